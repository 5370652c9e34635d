/*
 * The peer's timed loops as a library, for `cargo bench --bench datapath` to run on libmlx4_verbs.so. The model is then
 * the card. Everything else is hidden, so the peer's stand-ins for the kernel take no part.
 */
#include "more.c"

#define EXPORT __attribute__((visibility("default")))

struct program {
	struct bench *bench;
	uint64_t *consumed;
	uint32_t cqn, qpn, first_srqn;
	struct driver phases;
};

EXPORT void create_program(struct program *p, enum variant v, unsigned srqs, unsigned batch, unsigned chain, bool ex, bool inl)
{
	struct workload w = { .srqs = srqs, .batch = batch, .chain = chain, .ex = ex, .inl = inl };
	struct bench *b = create_queues(ibv_open_device(ibv_get_device_list(NULL)[0]), w, v);
	/* Our library keeps each queue's number in its handle. */
	*p = (struct program){ b, b->consumed, b->cq->handle, b->qp->qp_num, b->srq[0] ? b->srq[0]->handle : 0, driver_of(v) };
}
