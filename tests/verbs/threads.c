/*
 * Usage: threads DEVICE MESSAGES
 * Eight threads each send so many messages on one QP, repost to one SRQ and poll one CQ. Every message must arrive once.
 */
#include "common.h"
#include <pthread.h>
#include <stdatomic.h>

enum { THREADS = 8, BUFFERS = 63, BATCH = 4 };

static struct ibv_cq *cq;
static struct ibv_srq *srq;
static struct ibv_qp *qp;
static struct ibv_mr *mr;
static uint32_t buffers[BUFFERS], each;
static atomic_uint sent, received;
/* For each message: 1 once its send has completed, and 16 once it has arrived. */
static atomic_uchar *marks;

static void post_receive(uint64_t slot)
{
	struct ibv_sge sge = { (uintptr_t)&buffers[slot], sizeof(*buffers), mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = slot, .sg_list = &sge, .num_sge = 1 }, *bad;

	CHECK(!ibv_post_srq_recv(srq, &wr, &bad));
}

static void take(const struct ibv_wc *wc)
{
	CHECK(wc->status == IBV_WC_SUCCESS && wc->qp_num == qp->qp_num);
	if (wc->opcode == IBV_WC_SEND) {
		marks[wc->wr_id] += 1;
		sent++;
		return;
	}
	CHECK(wc->opcode == IBV_WC_RECV && wc->byte_len == 4 && buffers[wc->wr_id] < THREADS * each);
	marks[buffers[wc->wr_id]] += 16;
	post_receive(wc->wr_id);
	received++;
}

static void *work(void *index)
{
	uint32_t message = (uintptr_t)index * each, end = message + each;

	for (time_t deadline = time(NULL) + PATIENCE; sent < THREADS * each || received < THREADS * each;) {
		struct ibv_sge sge = { (uintptr_t)&message, sizeof(message) };
		struct ibv_send_wr wr = { message, NULL, &sge, 1, IBV_WR_SEND, IBV_SEND_INLINE }, *bad;
		struct ibv_wc wcs[BATCH];
		int status = message < end ? ibv_post_send(qp, &wr, &bad) : ENOMEM, found = ibv_poll_cq(cq, BATCH, wcs);

		CHECK((!status || status == ENOMEM) && found >= 0 && time(NULL) < deadline);
		message += !status;
		for (int i = 0; i < found; i++)
			take(&wcs[i]);
		if (status && !found)
			sched_yield();
	}
	return NULL;
}

int main(int argc, char **argv)
{
	struct ibv_srq_init_attr shared = { .attr = { BUFFERS, 1 } };
	pthread_t threads[THREADS];
	struct ibv_pd *pd;

	CHECK(argc == 3 && (each = atoi(argv[2])) && (marks = calloc(THREADS, each)));
	context = open_device(argv[1]);
	CHECK((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 255, NULL, NULL, 0)) && (srq = ibv_create_srq(pd, &shared)));
	CHECK((mr = ibv_reg_mr(pd, buffers, sizeof(buffers), IBV_ACCESS_LOCAL_WRITE)));
	struct ibv_qp_init_attr init = { NULL, cq, cq, srq, { .max_send_wr = 16, .max_inline_data = 4 }, IBV_QPT_RC, .sq_sig_all = 1 };

	CHECK((qp = ibv_create_qp(pd, &init)));
	bring_up(qp, qp, NULL);
	for (int slot = 0; slot < BUFFERS; slot++)
		post_receive(slot);
	for (uintptr_t i = 0; i < THREADS; i++)
		CHECK(!pthread_create(&threads[i], NULL, work, (void *)i));
	for (int i = 0; i < THREADS; i++)
		CHECK(!pthread_join(threads[i], NULL));
	for (uint32_t message = 0; message < THREADS * each; message++)
		CHECK(marks[message] == 17);

	CHECK(!ibv_destroy_qp(qp) && !ibv_destroy_srq(srq) && !ibv_destroy_cq(cq) && !ibv_dereg_mr(mr));
	CHECK(!ibv_dealloc_pd(pd) && !ibv_close_device(context));
	free(marks);
	printf("%u sent, %u received\n", sent, received);
	return 0;
}
