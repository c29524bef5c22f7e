"""Update rules: how replicas that train on different data come to agree."""
