from dataclasses import replace

import torch
from torchvision.transforms import functional as reference

from tests.train.samples import feed_for, random_dataset, recipe
from train.feed import feeds_for


def test_a_batch_is_what_torchvision_pads_crops_and_flips():
    dataset, feed = random_dataset(), feed_for(recipe())
    for picks in feed.epoch(torch.Generator().manual_seed(0)):
        for (index, top, left, flip), got, label in zip(picks.tolist(), *feed.batch(picks), strict=True):
            image = reference.to_pil_image(dataset.train_images[index].numpy())
            image = reference.crop(reference.pad(image, 4), top, left, 16, 16)
            wanted = reference.pil_to_tensor(reference.hflip(image) if flip else image)
            assert torch.equal(got, (wanted.float() - 128) / 64)
            assert label == dataset.train_labels[index]


def test_an_epoch_has_each_image_once_every_crop_and_a_new_order():
    feed, shuffle = feed_for(recipe(batch_size=128), count=2000), torch.Generator().manual_seed(0)
    batches = feed.epoch(shuffle)
    picks = torch.cat(batches)
    assert [len(batch) for batch in batches] == [128] * 15 + [80]
    assert sorted(picks[:, 0].tolist()) == list(range(2000))
    assert len(picks[:, 1:].unique(dim=0)) == 9 * 9 * 2
    assert not torch.equal(picks[:, 0], torch.cat(feed.epoch(shuffle))[:, 0])


def test_without_augmentation_the_images_are_untouched():
    dataset = random_dataset()
    for batch_size in (16, 1000):
        feed = feed_for(recipe(augment=False, batch_size=batch_size))
        picks = feed.epoch(torch.Generator())[0]
        inputs, labels = feed.batch(picks)
        assert torch.equal(inputs * 64 + 128, dataset.train_images[picks[:, 0]].permute(0, 3, 1, 2).float())
        assert torch.equal(labels, dataset.train_labels[picks[:, 0]])


def test_members_share_their_images_and_keep_their_labels():
    first, other = random_dataset(), random_dataset(count=40)
    datasets = [first, other, replace(first, train_labels=(first.train_labels + 1) % 10)]
    for batch_size in (16, 1000):
        feeds = feeds_for(datasets, batch_size, False, torch.device("cpu"))
        assert feeds[0].train[0].data_ptr() == feeds[2].train[0].data_ptr() != feeds[1].train[0].data_ptr()
        for feed, dataset in zip(feeds, datasets, strict=True):
            picks = feed.epoch(torch.Generator())[0]
            assert torch.equal(feed.batch(picks)[1], dataset.train_labels[picks[:, 0]])
