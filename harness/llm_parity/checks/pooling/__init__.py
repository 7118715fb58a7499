"""The checks of embedders, rerankers and classifiers."""
