"""Users' tables and edge files as features, and the scikit-learn estimators."""
