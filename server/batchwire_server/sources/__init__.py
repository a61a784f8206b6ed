"""What formats are made of. `Format` and `Source` are also the contract for other packages'."""

from batchwire_server.sources.base import Format, NoKeys, Source, Splits

__all__ = ["Format", "NoKeys", "Source", "Splits"]
