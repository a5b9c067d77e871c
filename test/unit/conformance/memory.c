/* Allocation, transfers, and what a failure does to a queue. */
#include <string.h>

#include "suite.h"

enum {
    COUNT = 100003,
    BYTES = COUNT * sizeof(float),
    N_QUEUES = 300
};

static bool holds(const void *block, const void *host, size_t bytes)
{
    return memcmp(to_host(tested, block, bytes, 1), host, bytes) == 0;
}

static void round_trip(const void *)
{
    const AnnDevice *device = tested.device;
    char *host = (char *)random_matrix(DATA_NORMAL, 1, COUNT);
    char *block = device_array(tested, BYTES, 1);

    EXPECT((uintptr_t)block % 256 == 0, "a block is misaligned");
    device->pin(tested.queue, host, BYTES);
    device->upload(tested.queue, block, host, BYTES);
    device->unpin(tested.queue, host);
    EXPECT(holds(block, host, BYTES), "a download differs from the upload");

    device->zero(tested.queue, block + 5, 1001);
    device->zero(tested.queue, block, 0);
    device->upload(tested.queue, block, host + 1, 0);
    memset(host + 5, 0, 1001);
    EXPECT(holds(block, host, BYTES), "zero cleared the wrong bytes");
}

static void resize_keeps_bytes(const void *)
{
    const AnnDevice *device = tested.device;
    const float *host = random_matrix(DATA_NORMAL, 1, COUNT);
    void *block = device->resize(tested.queue, nullptr, 0, BYTES);

    device->upload(tested.queue, block, host, BYTES);
    block = device->resize(tested.queue, block, BYTES, (size_t)BYTES * 50);
    EXPECT((uintptr_t)block % 256 == 0, "a grown block is misaligned");
    EXPECT(holds(block, host, BYTES), "growing lost bytes");
    block = device->resize(tested.queue, block, 100, 100);
    EXPECT(holds(block, host, 100), "shrinking lost bytes");
    device->release(tested.queue, block);
}

static void expect_no_memory(const void *block)
{
    EXPECT(!block, "an impossible allocation succeeded");
    EXPECT(tested.device->finish(tested.queue) == ANN_NO_MEMORY, "the status is not ANN_NO_MEMORY");
    EXPECT(tested.queue->error.message[0], "the failure has no message");
}

static void failed_allocation(const void *)
{
    const AnnDevice *device = tested.device;
    /* A GPU cannot give all of its memory, so the driver itself refuses. A host may overcommit. */
    size_t too_much = device->is_gpu ? device->memory_bytes : SIZE_MAX / 4;
    float *host = random_matrix(DATA_NORMAL, 1, COUNT);
    float *block = to_device(tested, host, COUNT, sizeof(float));
    AnnRows rows = {block, COUNT, nullptr};

    expect_no_memory(device->alloc(tested.queue, too_much));
    device->zero(tested.queue, block, BYTES);
    device->combine(tested.queue, rows, rows, 3, (AnnRows){}, 0, 1, COUNT);
    EXPECT(!device->alloc(tested.queue, 1), "a failed queue allocated");
    tested.queue->error = (AnnError){};
    EXPECT(holds(block, host, BYTES), "a failed queue went on working");

    expect_no_memory(device->resize(tested.queue, block, BYTES, SIZE_MAX / 4));
    tested.queue->error = (AnnError){};
    device->combine(tested.queue, rows, rows, 2, (AnnRows){}, 0, 1, COUNT);
    for (size_t i = 0; i < COUNT; i++)
        host[i] *= 2;
    EXPECT(holds(block, host, BYTES), "the queue did not recover");
}

static void many_queues(const void *)
{
    const AnnDevice *device = tested.device;
    AnnQueue *queues[N_QUEUES];
    AnnError error = {};
    size_t n_open = 0;

    while (n_open < N_QUEUES && (queues[n_open] = device->queue_open(device, &error)))
        n_open++;
    EXPECT(n_open == N_QUEUES, "queue %zu did not open: %s", n_open, error.message);
    for (size_t i = 0; i < n_open; i++) {
        void *block = device->alloc(queues[i], sizeof(i));

        device->upload(queues[i], block, &i, sizeof(i));
        EXPECT(device->finish(queues[i]) == ANN_OK, "%s", queues[i]->error.message);
        device->queue_close(queues[i]);
        EXPECT(holds(block, &i, sizeof(i)), "a block did not outlive its queue");
        device->release(tested.queue, block);
    }
}

void test_memory(void)
{
    run_case("memory", "round trip", round_trip, nullptr);
    run_case("memory", "resize", resize_keeps_bytes, nullptr);
    run_case("memory", "failed allocation", failed_allocation, nullptr);
    run_case("memory", "many queues", many_queues, nullptr);
}
