"""Operations that are made of products, and know nothing of lanes."""
