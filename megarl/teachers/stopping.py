"""Stop tokens for a student and a teacher that end their turns on different tokens."""

from collections.abc import Collection


def all_stops(student: Collection[int], teacher: Collection[int]) -> list[int]:
    """The tokens over which the teacher's probability is summed where the student has stopped.

    The teacher gives the student's stop token almost no probability, which would teach the student never to
    stop. If both have the same stop tokens, the list is empty, and they are scored like any other token.
    """
    return [] if set(student) == set(teacher) or not teacher else sorted({*student, *teacher})
