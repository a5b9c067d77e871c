#include "protocol/message.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

typedef union Control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
} Control;

AnnSearchLayout ann_search_layout(const AnnRequest *request)
{
    const AnnSearchRequest *each = &request->search.request;
    size_t n_queries = request->search.n_queries;
    AnnSearchLayout layout;

    layout.results = n_queries * each->dims * sizeof(float);
    layout.candidates = layout.results + n_queries * sizeof(AnnSearchResult);
    layout.mask = layout.candidates + n_queries * each->capacity * sizeof(AnnCandidate);
    layout.end = layout.mask + request->search.n_mask_tids * sizeof(AnnTid);
    return layout;
}

bool ann_message_send(int socket, const void *message, size_t bytes, int descriptor)
{
    struct iovec data = {.iov_base = (void *)message, .iov_len = bytes};
    struct msghdr envelope = {.msg_iov = &data, .msg_iovlen = 1};
    Control control = {.bytes = {}};
    ssize_t sent;

    if (descriptor >= 0) {
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        control.header.cmsg_len = CMSG_LEN(sizeof(int));
        memcpy(CMSG_DATA(&control.header), &descriptor, sizeof(int));
        envelope.msg_control = &control;
        envelope.msg_controllen = sizeof(control);
    }
    do
        sent = sendmsg(socket, &envelope, MSG_NOSIGNAL);
    while (sent < 0 && errno == EINTR);
    return sent == (ssize_t)bytes;
}

bool ann_message_receive(int socket, void *message, size_t bytes, int *descriptor)
{
    struct iovec data = {.iov_base = message, .iov_len = bytes};
    Control control = {.bytes = {}};
    struct msghdr envelope = {.msg_iov = &data,
                              .msg_iovlen = 1,
                              .msg_control = &control,
                              .msg_controllen = sizeof(control)};
    ssize_t received;
    int attached = -1;

    do
        received = recvmsg(socket, &envelope, MSG_CMSG_CLOEXEC);
    while (received < 0 && errno == EINTR);
    if (received > 0 && control.header.cmsg_type == SCM_RIGHTS)
        memcpy(&attached, CMSG_DATA(&control.header), sizeof(int));

    bool is_whole = received == (ssize_t)bytes && !(envelope.msg_flags & MSG_TRUNC);

    if (is_whole && descriptor)
        *descriptor = attached;
    else if (attached >= 0)
        close(attached);
    return is_whole;
}
