"""The `student` stage: see semidet.stages.student."""

from semidet.stages import run

if __name__ == "__main__":
    run("student")
