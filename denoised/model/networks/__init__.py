"""The networks, their layers and their fused forms."""
