"""A student and a teacher that end their turns on different tokens."""

from collections.abc import Collection


def all_stops(student: Collection[int], teacher: Collection[int]) -> list[int]:
    """The tokens over which the teacher's probability is summed where the student has stopped.

    Otherwise the student would be taught never to stop, as the teacher gives its token almost nothing. If
    both stop on the same tokens, there are none, and each is scored as any other token is.
    """
    return [] if set(student) == set(teacher) or not teacher else sorted({*student, *teacher})
