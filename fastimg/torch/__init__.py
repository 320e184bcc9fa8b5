"""Everything that imports torch."""

from fastimg.errors import import_extra

import_extra("torch", "torch", "This part of fastimg")
