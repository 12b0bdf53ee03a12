import car_core as car
from car_core.jobs.ablation import AblationJob
from car_core.jobs.comparison import HarnessComparisonJob
from car_core.jobs.fixes import FixJob
from car_core.jobs.variants import save_variant
from tests.support.interfaces import Feature, click_button

VARIANT = car.Variant("strict", add_to_prompt="never")


def start_with_variant(inputs, page, button_label, **query):
    app = inputs.open_page(page, **query)
    workspace = car.Workspace()
    save_variant(workspace, inputs.trace, VARIANT)
    workspace.close()
    next(picker for picker in app.run().multiselect if "strict" in picker.options).select(
        "strict"
    ).run()
    click_button(app, button_label)


def get_sides(inputs):
    return {"Unchanged": inputs.harness, "strict": VARIANT}


def create_file_comparison(inputs):
    names = [f"{inputs.harness.title} ({number})" for number in (1, 2)]
    return HarnessComparisonJob([inputs.trace], dict.fromkeys(names, inputs.harness))


FEATURES = [
    Feature(
        "ablation",
        lambda i: AblationJob(i.trace, i.harness, 1),
        lambda i, **kw: car.why_here(i.trace, i.harness, 1, **kw),
        start_on_page=lambda i: click_button(
            i.open_page("investigate", step="1", view="Why here?"), "Find what drives it"
        ),
    ),
    Feature(
        "fix",
        lambda i: FixJob(i.trace, i.harness, [VARIANT]),
        lambda i, **kw: car.try_fix(i.trace, i.harness, VARIANT, **kw),
        start_on_page=lambda i: start_with_variant(
            i, "investigate", "Test the fix", view="Test a fix"
        ),
    ),
    Feature(
        "variant comparison",
        lambda i: HarnessComparisonJob([i.trace], get_sides(i)),
        lambda i, **kw: car.compare_harnesses([i.trace], get_sides(i), **kw),
        start_on_page=lambda i: start_with_variant(
            i, "compare", "Run the comparison", mode="Run now"
        ),
        interrupt_after=8,
    ),
    Feature(
        "harness comparison",
        create_file_comparison,
        lambda i, **kw: car.compare_harnesses(i.trace_path, [i.harness_path] * 2, **kw),
        lambda i: ["compare", *i.arguments, "--harness", i.harness_path],
        interrupt_after=8,
    ),
]
