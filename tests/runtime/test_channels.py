from rtfuse.runtime.channels import Channel, RetainedChannel


def test_subscribers_receive_messages_in_order_while_subscribed():
    channel, first, second = Channel(), [], []
    channel.publish(0)
    assert not channel.has_subscribers
    channel.subscribe(first.append)
    channel.publish(1)
    channel.subscribe(second.append)
    channel.publish(2)
    channel.unsubscribe(first.append)
    channel.publish(3)
    assert (first, second, channel.has_subscribers) == ([1, 2], [2, 3], True)


def test_subscriber_can_unsubscribe_during_delivery():
    channel, received = Channel(), []

    def unsubscribe_self(_message):
        channel.unsubscribe(unsubscribe_self)

    channel.subscribe(unsubscribe_self)
    channel.subscribe(received.append)
    channel.publish(1)
    channel.unsubscribe(received.append)
    assert (received, channel.has_subscribers) == ([1], False)


def test_retained_channel_replays_only_last_message_to_new_subscriber():
    channel, early, late = RetainedChannel(), [], []
    channel.subscribe(early.append)
    channel.publish(1)
    channel.publish(2)
    channel.subscribe(late.append)
    channel.publish(3)
    assert (early, late) == ([1, 2, 3], [2, 3])
