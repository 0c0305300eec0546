"""What a training step touches, and how to put that back."""
