"""The `plan` stage: see semidet.stages.plan."""

from semidet.stages import run

if __name__ == "__main__":
    run("plan")
