"""The GRPO recipe with updates that take long enough for generating ranks to run ahead."""

import time

import megarl
from megarl.recipes.grpo.__main__ import train

if __name__ == "__main__":
    learn = megarl.Actor.learn
    megarl.Actor.learn = lambda *arguments: time.sleep(3) or learn(*arguments)
    megarl.launch(train)
