"""An OpenEnv server on the loopback port in its argument. Each of an episode's two words earns a reward."""

import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Word(Action):
    word: str


class Question(Observation):
    ask: str


class TwoWords(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, topic="anything"):
        self.words = 0
        return Question(ask=f"A word on {topic}?")

    def step(self, action):
        self.words += 1
        return Question(ask="Another?", reward=sum(map(ord, action.word)) % 7 / 6, done=self.words == 2)

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    app = create_fastapi_app(TwoWords, Word, Question, max_concurrent_envs=16)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
