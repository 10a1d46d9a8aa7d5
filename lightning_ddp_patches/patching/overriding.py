"""`typing.override` for every Python. With it, a misspelt method is a mypy error."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typing_extensions import override as override
else:

    def override(method):
        return method
