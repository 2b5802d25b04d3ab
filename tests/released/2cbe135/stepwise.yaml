env: {cls: "plugins.py:Guess", max_turns: 3}
algorithm: {estimator: "plugins.py:estimator", loss: "plugins.py:loss", gamma: 0.9}
