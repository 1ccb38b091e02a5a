"""The `teacher` stage: see semidet.stages.teacher."""

from semidet.stages import run

if __name__ == "__main__":
    run("teacher")
