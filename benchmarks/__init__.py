"""Speed beside the peers. Run ``python -m benchmarks`` from the checkout, with the ``bench`` extra."""
