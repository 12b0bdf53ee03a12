from car_core.attribution.decisive.actions import (
    DELAYED,
    OMITTED,
    REPEATED,
    UNOBSERVED,
    ActionMatcher,
)


def match_rollouts(recorded, *rollouts):
    matcher = ActionMatcher(recorded)
    for _, actions in rollouts:
        matcher.add_actions(actions)
    return matcher.match_rollouts(rollouts).tolist()


def test_a_detour_does_not_shift_the_later_steps():
    codes = match_rollouts(["a", "b", "c", "d"], (1, ["b", "search", "c", "d"]))
    assert codes == [[UNOBSERVED, REPEATED, DELAYED, REPEATED]]


def test_tokens_of_a_single_turn_are_ignored_and_recurring_ones_are_not():
    codes = match_rollouts(
        ["ls id1", "rm x id2"],
        (0, ["ls id3", "rm x id4"]),
        (0, ["ls id5", "rm x backup id6"]),
        (1, ["rm x backup id7"]),
    )
    assert codes == [[REPEATED, REPEATED], [REPEATED, OMITTED], [UNOBSERVED, OMITTED]]


def test_a_rollout_that_ended_early_says_nothing_about_distant_steps():
    (codes,) = match_rollouts(list("abcdefg"), (0, ["a"]))
    assert codes[:2] == [REPEATED, OMITTED] and codes[-1] == UNOBSERVED
