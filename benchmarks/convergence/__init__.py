"""Does training with narrow storage reach the loss of float32?"""
