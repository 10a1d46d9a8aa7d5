"""How far a run is from one device. Each measure takes both as epochs, and an epoch is all ranks' batches."""

from collections import Counter

COUNT = 48
LABELS = [sample % 12 for sample in range(COUNT)]
UNEVEN_LABELS = [0] * 24 + [1] * 16 + [2] * 8
LENGTHS = [1 + sample * 29 % COUNT for sample in range(COUNT)]


def samples_of(epoch):
    return [sample for batch in epoch for sample in batch]


def _over_epochs(measure):
    def total(run, one_device):
        assert len(run) == len(one_device)
        return sum(map(measure, run, one_device))

    total.__name__ = measure.__name__
    return total


def _difference(ours, theirs):
    ours, theirs = Counter(ours), Counter(theirs)
    return sum(((ours - theirs) + (theirs - ours)).values())


@_over_epochs
def wrong_length(epoch, one_device):
    """Samples too many or too few."""
    return abs(len(samples_of(epoch)) - len(samples_of(one_device)))


@_over_epochs
def wrong_samples(epoch, one_device):
    """Samples that only one of the two has, or has more often."""
    return _difference(samples_of(epoch), samples_of(one_device))


@_over_epochs
def lost_samples(epoch, one_device):
    return len(set(samples_of(one_device)) - set(samples_of(epoch)))


@_over_epochs
def wrong_batches(epoch, one_device):
    """Batches that only one of the two has, or has more often."""
    return _difference(map(tuple, epoch), map(tuple, one_device))


@_over_epochs
def lone_anchors(epoch, one_device):
    """Samples with no other of their class in their batch."""

    def count(batches):
        return sum(list(Counter(LABELS[sample] for sample in batch).values()).count(1) for batch in batches)

    return abs(count(epoch) - count(one_device))


@_over_epochs
def broken_triplets(epoch, one_device):
    """Runs of three that are not an anchor, a positive and a negative."""

    def count(batches):
        labels = [LABELS[sample] for sample in samples_of(batches)]
        triplets = zip(labels[0::3], labels[1::3], labels[2::3])
        return sum(not anchor == positive != negative for anchor, positive, negative in triplets)

    return abs(count(epoch) - count(one_device))


@_over_epochs
def wrong_classes(epoch, one_device):
    """Samples too many or too few, class by class."""
    return _difference(*([UNEVEN_LABELS[sample] for sample in samples_of(each)] for each in (epoch, one_device)))


@_over_epochs
def wasteful_batches(epoch, one_device):
    """Batches that are padded half as much again as the worst of one device."""

    def padding(batch):
        lengths = [LENGTHS[sample] for sample in batch]
        return max(lengths) * len(lengths) - sum(lengths)

    return sum(padding(batch) > 1.5 * max(map(padding, one_device)) for batch in epoch)


def repeated_epochs(run, one_device):
    """Epochs with the order of an earlier one, beyond those of one device."""

    def orders(epochs):
        return len({tuple(samples_of(epoch)) for epoch in epochs})

    return abs(orders(run) - orders(one_device))
