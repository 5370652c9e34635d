/*
 * Usage: GLIBC_TUNABLES=glibc.malloc.tcache_count=0 soak DEVICE ROUNDS
 * The soak of benches/scale.rs, through verbs. Each round sends 1024 checked messages over 16 XRC SRQs. It replaces the
 * connection, and one SRQ whose completions are still in the CQ. Memory and descriptors must stay level.
 * The variable turns off malloc's cache, which fills slowly and counts as in use.
 */
#include "common.h"

#include <malloc.h>

enum { MESSAGES = 1024, SRQS = 16, DEPTH = MESSAGES / SRQS };

static uint64_t buffers[SRQS][DEPTH];
static struct ibv_srq *srqs[SRQS];
static struct ibv_srq_init_attr_ex srq_init = {
	.attr = { DEPTH, 1 }, .srq_type = IBV_SRQT_XRC,
	.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
};
static struct ibv_mr *mr;

static void post(int srq, uint64_t *buffer)
{
	struct ibv_sge entry = { (uintptr_t)buffer, sizeof(*buffer), mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = (uintptr_t)buffer, .sg_list = &entry, .num_sge = 1 }, *bad;

	CHECK(!ibv_post_srq_recv(srqs[srq], &wr, &bad));
}

static void replace(int srq)
{
	CHECK(!srqs[srq] || !ibv_destroy_srq(srqs[srq]));
	CHECK((srqs[srq] = ibv_create_srq_ex(context, &srq_init)));
	for (int i = 0; i < DEPTH; i++)
		post(srq, &buffers[srq][i]);
}

/* Each message is its own number. */
static void send_round(struct ibv_cq *cq, uint64_t first)
{
	struct ibv_qp *target = ibv_create_qp_ex(context, &(struct ibv_qp_init_attr_ex){
		.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = srq_init.xrcd });
	struct ibv_qp *initiator = ibv_create_qp_ex(context, &(struct ibv_qp_init_attr_ex){
		.qp_type = IBV_QPT_XRC_SEND, .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = srq_init.pd, .send_cq = cq,
		.cap = { .max_send_wr = MESSAGES, .max_send_sge = 1, .max_inline_data = sizeof(first) } });

	CHECK(target && initiator);
	bring_up(target, initiator, NULL);
	bring_up(initiator, target, NULL);
	for (uint64_t number = first; number < first + MESSAGES; number++) {
		struct ibv_sge entry = { (uintptr_t)&number, sizeof(number) };
		struct ibv_send_wr *bad, wr = { .sg_list = &entry, .num_sge = 1, .opcode = IBV_WR_SEND };

		wr.send_flags = IBV_SEND_INLINE | (number == first + MESSAGES - 1 ? IBV_SEND_SIGNALED : 0);
		CHECK(!ibv_get_srq_num(srqs[number % SRQS], &wr.qp_type.xrc.remote_srqn) && !ibv_post_send(initiator, &wr, &bad));
	}
	CHECK(next(cq).status == IBV_WC_SUCCESS && !ibv_destroy_qp(initiator) && !ibv_destroy_qp(target));
}

int main(int argc, char **argv)
{
	struct ibv_xrcd_init_attr domain = { IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT };
	size_t heap = 0;
	int descriptor = 0;

	CHECK(argc == 3);
	context = open_device(argv[1]);
	struct ibv_cq *sends = ibv_create_cq(context, MESSAGES, NULL, NULL, 0);

	CHECK(sends && (srq_init.cq = ibv_create_cq(context, 2 * MESSAGES, NULL, NULL, 0)));
	CHECK((srq_init.pd = ibv_alloc_pd(context)) && (srq_init.xrcd = ibv_open_xrcd(context, &domain)));
	CHECK((mr = ibv_reg_mr(srq_init.pd, buffers, sizeof(buffers), IBV_ACCESS_LOCAL_WRITE)));
	for (int srq = 0; srq < SRQS; srq++)
		replace(srq);
	uint64_t rounds = atoi(argv[2]);

	for (uint64_t round = 0; round < rounds; round++) {
		send_round(sends, round * MESSAGES);
		replace(round % SRQS);
		for (uint64_t number = round * MESSAGES; number < (round + 1) * MESSAGES; number++) {
			if (number % SRQS == round % SRQS)
				continue;
			struct ibv_wc wc = next(srq_init.cq);

			CHECK(wc.status == IBV_WC_SUCCESS && *(uint64_t *)wc.wr_id == number);
			post(number % SRQS, (uint64_t *)wc.wr_id);
		}
		if (round == rounds / 5)
			heap = mallinfo2().uordblks, close(descriptor = dup(0));
	}
	fprintf(stderr, "heap: %zu bytes, then %zu\n", heap, mallinfo2().uordblks);
	CHECK(mallinfo2().uordblks < heap + (8 << 10) && dup(0) == descriptor);
	printf("%lu messages\n", rounds * MESSAGES);
	return 0;
}
