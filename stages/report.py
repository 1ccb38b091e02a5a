"""The `report` stage: see semidet.stages.report."""

from semidet.stages import run

if __name__ == "__main__":
    run("report")
