"""The paragraph that describes each method in a report's Method section."""

REPLAY = (
    "Replay. A step is one model turn and what the world answered; steps count from 0. A rollout "
    "keeps the recording up to a step, changes something, and lets the agent decide the rest "
    "afresh. Brackets hold 95% intervals. A rollout that could not finish counts neither way and "
    "widens them. Results are about the agent that was replayed, which may be a stand-in."
)
DECISIVE = (
    "Decisive step. Redrawing a step redraws all later ones too, so the fall in the pass rate from "
    "one step to the next is what that step gave away. The decisive step has the largest fall, if "
    "that is at least 15 points. The point of commitment is the last step whose redraw still "
    "rescues the run. Probabilities and the band are posterior ones, and hold wherever the search "
    "stopped."
)
COMMITMENT = (
    "Point of commitment (Causal Agent Replay, Shah, 2026). Redrawing a step redraws all later "
    "ones too, so innocent early steps also rescue the run. The cause is the last step whose "
    "redraw still rescues at least {threshold:.0%} of rollouts. Its confidence is a posterior "
    "probability, and the intervals hold wherever the search stopped."
)
BLAME = (
    "Shares of blame. Some steps are held to their recorded actions and the others are redrawn. A "
    "step's Shapley value is what holding it adds to the chance of failure, averaged over such "
    "choices. A mechanical step only carries out an earlier decision, and gets no share. "
    "Where redraws cannot be aligned with the recorded steps, the shares are in time order "
    "instead: each step's drop in pass probability."
)
DROPS = (
    "Shares in time order. The rollouts could not be aligned with the recording, so a step's share "
    "is the fall in the pass rate from it to the next step, and not a Shapley value."
)
DRIVERS = (
    "What drove a step. Parts of what the agent saw are removed and the step is redrawn. A part's "
    "Shapley value is what its presence adds to the chance of the bad decision."
)
FIX = (
    "Testing a fix. Runs that had failed and runs that had passed are replayed with the fix and "
    "without it, on fresh rollouts. It works if it clearly helps the first and a large harm to the "
    "second is ruled out. The claim covers the runs that were tried."
)
BELIEFS = (
    "Beliefs (Agent Step Value). A channel gives each candidate answer a probability before and "
    "after each step. Entropy movement is the gain in certainty, surprise the size of the change, "
    "and gold margin gain the move toward the right answer. Channels can disagree."
)
EVIDENCE = (
    "Evidence. Each action that changes something is checked against what the run had read by "
    "then. No model is called. It shows what the agent could have known, not what caused a failure."
)
COMPARISON = (
    "Comparison. Sides are compared task by task where tasks can be paired, so repeats of one task "
    "do not count as independent. A side is better only where the interval excludes no difference. "
    "Whether these tasks alone got worse is an exact test stratified by task, "
    "in which every repeat counts."
)
DEBATE = (
    "Debate. Two models take turns to name the step at fault. What they conclude is an opinion "
    "until a replay confirms or refutes it."
)
