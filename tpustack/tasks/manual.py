"""What `tpustack --help` and `tpustack TASK --help` print."""

import textwrap

from tpustack.tasks.base import Definition, definitions
from tpustack.tasks.parser import spellings

_WIDTH = 100
# The tasks by what one is doing, each with the rest of an example.
GROUPS = {
    "Get started": {
        "demo": "",
        "init": "--workspace --infra ../tpu-infra",
        "types": "v6e",
        "cost": "-s dev-east5",
        "doctor": "-s dev-east5",
    },
    "Get a slice, and give it back": {
        "allocate": "--tpu-type v6e-8,v5p-8 --capacity spot,flex-start --zone any --ttl 4h",
        "extend": "--ttl 8h",
        "release": "--tpu-name mine",
        "adopt": "my-tpu-vm --zone us-east5-a",
    },
    "Edit and run": {
        "execute": "--worker all -- python train.py --steps 100",
        "watch": "-- pytest tests/test_kernel.py",
        "sync": "--dry",
        "setup-env": "-e HF_TOKEN",
        "connect": "--worker 2",
        "pull": "'profiles/*.pb' --worker all",
        "forward": "6006",
    },
    "Look after runs": {
        "runs": "--json",
        "logs": "--run 5e1f0a77 -f",
        "stop": "--run 5e1f0a77",
        "unlock": "--force",
    },
    "Queue jobs on Ray": {
        "submit": "--on v6e-16 --no-wait -- python train.py",
        "jobs": "",
        "job-logs": "job-249bf03c -f",
        "job-stop": "job-249bf03c",
        "dashboard": "--port 8265",
    },
    "Look after the stack": {
        "status": "",
        "wait": "--timeout 2h",
        "heal": "--tpu-name dev --resume",
        "sweep": "--dry",
        "ray-start": "--restart",
        "ray-attach": "--tpu-name dev",
        "kubeconfig": "--use",
        "simulate": "preemption --tpu-name dev",
    },
}


def example(name: str) -> str:
    return next(f"tpustack {name} {tasks[name]}".strip() for tasks in GROUPS.values() if name in tasks)


def overview() -> str:
    summaries = {each.name: each.summary for each in definitions()}
    parts = ["Usage: tpustack TASK [FLAGS]\n\n`pulumi up` and `pulumi destroy` make and remove the stack."]
    parts += [
        f"{title}:\n" + _columns({name: summaries[name] for name in tasks}) for title, tasks in GROUPS.items()
    ]
    more = {
        "tpustack TASK --help": "Show a task's flags, and an example.",
        "tpustack --version": "Show the version.",
        "tpustack --print-completion-script bash": "Set up tab completion. It also takes zsh and fish.",
    }
    return "\n\n".join([*parts, "More:\n" + _columns(more)])


def page(task: Definition) -> str:
    positional = task.positional and task.positional.upper()
    if positional and (task.unless or task.is_positional_optional):
        positional = f"[{positional}]"
    usage = [task.name, positional, "[FLAGS]" * bool(task.defaults), "-- COMMAND" * ("cmd" in task.defaults)]
    flags = {
        flag_label(task, name): task.help[name]
        + (
            f" The default is {default}."
            if isinstance(default, str) and "Defaults" not in task.help[name]
            else ""
        )
        for name, default in task.defaults.items()
    }
    parts = [
        f"Usage: tpustack {' '.join(filter(None, usage))}",
        task.summary,
        f"Example:\n  {example(task.name)}",
    ]
    return "\n\n".join(parts + (["Flags:\n" + _columns(flags)] if flags else []))


def flag_label(task: Definition, name: str) -> str:
    if name == task.positional:
        return name.upper()
    default, flag = task.defaults[name], name.replace("_", "-")
    short = [each for each, (its, _) in spellings(task).items() if its == name and each[1] != "-"]
    return ", ".join([*short, f"--{'[no-]' * (default is True)}{flag}"]) + " VALUE" * (
        not isinstance(default, bool)
    )


def _columns(rows: dict[str, str]) -> str:
    indent = max(map(len, rows)) + 4
    return "\n".join(
        textwrap.fill(
            text,
            _WIDTH,
            initial_indent=f"  {name}".ljust(indent),
            subsequent_indent=" " * indent,
            break_on_hyphens=False,
        )
        for name, text in rows.items()
    )
