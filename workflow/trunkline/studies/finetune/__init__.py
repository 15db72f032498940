"""Fine-tunes without a partner: one, or a sweep over a grid."""
