"""What all kinds of study plan with: the context, sections, arms, pairs and costs."""
