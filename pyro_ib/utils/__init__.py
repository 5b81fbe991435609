"""Small tools that know nothing of bottlenecks."""
