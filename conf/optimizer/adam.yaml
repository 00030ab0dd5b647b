kind: adam  # Adam, with any decay added to the gradient
