/*
 * more: libmlx4_peer's method on send completions, RDMA writes, RC receives and
 * two threads on one CQ. README.md defines the workloads.
 *
 *   gcc -O2 -Wall -Wextra -o more more.c -libverbs -lmlx4
 */
#define main peer_main
#include "libmlx4_peer.c"
#undef main

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

enum variant { PLAIN, SEND_POLL, WRITE_POST, RC_SRQ, RC_OWN, TWO_THREADS };
enum { RKEY = 0x5678, RQ_ENTRIES = 2048 };

/* ---- The application ---- */

/* Polls `count` completions, 16 at a time. A send's length is undefined. */
LOOP drain(struct bench *b, bool ex, unsigned count, enum variant v)
{
	struct ibv_poll_cq_attr attr = { 0 };
	struct ibv_cq_ex *cq = b->cq_ex;
	struct ibv_wc wc[MAX_BATCH];
	struct recv_chain c;
	uint64_t sum = 0;
	chain_init(&c, 1);
	for (unsigned done = 0; done < count; done += MAX_BATCH) {
		CHECK(ex || ibv_poll_cq(b->cq, MAX_BATCH, wc) == MAX_BATCH);
		for (unsigned i = 0; i < MAX_BATCH; i++) {
			CHECK(!ex || !(i ? ibv_next_poll(cq) : ibv_start_poll(cq, &attr)));
			CHECK((ex ? cq->status : wc[i].status) == IBV_WC_SUCCESS);
			uint64_t wr_id = ex ? cq->wr_id : wc[i].wr_id;
			sum += wr_id ^ (v == SEND_POLL ? 0 : ex ? ibv_wc_read_byte_len(cq) : wc[i].byte_len);
			if (v == RC_OWN) {
				c.wr[0].wr_id = wr_id, c.sge[0].addr = buf_addr(wr_id);
				CHECK(!ibv_post_recv(b->qp, c.wr, &c.bad));
			}
		}
		if (ex)
			ibv_end_poll(cq);
	}
	return sum;
}

LOOP post_on_rc(struct bench *b, enum variant v)
{
	struct ibv_sge sge = { .length = BUF_LEN, .lkey = LKEY };
	struct ibv_send_wr *bad, wr = { .sg_list = &sge, .num_sge = 1, .wr.rdma.rkey = RKEY,
					.opcode = v == WRITE_POST ? IBV_WR_RDMA_WRITE : IBV_WR_SEND };
	for (uint64_t n = b->next_send, end = n + OPS; n < end; n++) {
		wr.wr_id = n, wr.wr.rdma.remote_addr = sge.addr = buf_addr(n);
		wr.send_flags = v == SEND_POLL || send_signaled(n) ? IBV_SEND_SIGNALED : 0;
		CHECK(!ibv_post_send(b->qp, &wr, &bad));
	}
	b->next_send += OPS;
	return 0;
}

static uint64_t post_signaled(struct bench *b) { return post_on_rc(b, SEND_POLL); }
static uint64_t post_writes(struct bench *b) { return post_on_rc(b, WRITE_POST); }
static uint64_t poll_sends(struct bench *b) { return b->w.ex ? drain(b, true, OPS, SEND_POLL) : drain(b, false, OPS, SEND_POLL); }
static uint64_t cycle_own(struct bench *b) { return b->w.ex ? drain(b, true, OPS, RC_OWN) : drain(b, false, OPS, RC_OWN); }

/* The turn is odd while the second thread has work. */
static struct { atomic_uint turn; uint64_t sum; } second __attribute__((aligned(64)));

static void await_turn(unsigned parity)
{
	for (unsigned spins = 0; atomic_load(&second.turn) % 2 != parity; spins++)
		if (spins > 1 << 20)
			sched_yield();
}

static void *second_thread(void *b)
{
	for (;; second.turn++) {
		await_turn(1);
		second.sum = drain(b, false, OPS / 2, TWO_THREADS);
	}
	return NULL;
}

static uint64_t poll_in_two_threads(struct bench *b)
{
	second.turn++;
	uint64_t sum = drain(b, false, OPS / 2, TWO_THREADS);
	await_turn(0);
	return sum + second.sum;
}

static struct driver driver_of(enum variant v)
{
	struct driver d = verbs;
	if (v == SEND_POLL)
		d.send = post_signaled, d.poll = poll_sends;
	else if (v == WRITE_POST)
		d.send = post_writes;
	else if (v == RC_OWN)
		d.cycle = cycle_own;
	else if (v == TWO_THREADS)
		d.poll = poll_in_two_threads;
	return d;
}

/* ---- Setup, in verbs that any provider takes ---- */

static void connect_qp(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = { .port_num = 1, .path_mtu = IBV_MTU_1024, .dest_qp_num = RECV_QPN,
				    .ah_attr = { .dlid = 1, .port_num = 1 } };
	int responds = qp->qp_type == IBV_QPT_XRC_SEND ? 0 : IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	int masks[] = {
		IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS,
		IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | responds,
		IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
	};
	for (unsigned i = 0; i < (qp->qp_type == IBV_QPT_XRC_RECV ? 2 : 3); i++) {
		attr.qp_state = IBV_QPS_INIT + i;
		CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[i]));
	}
}

static struct bench *create_queues(struct ibv_context *ctx, struct workload w, enum variant v)
{
	struct bench *b = calloc(1, sizeof *b);
	CHECK(b && ctx);
	struct ibv_pd *pd = ibv_alloc_pd(ctx);
	struct ibv_xrcd *xrcd = ibv_open_xrcd(ctx, &(struct ibv_xrcd_init_attr){
		.comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, .fd = -1, .oflags = O_CREAT });
	b->w = w, b->rng = 1, b->srq_entries = w.srqs == 1 ? 2048 : 64;
	create_cq(b, ctx);
	CHECK(pd && xrcd);

	struct ibv_srq_attr size = { .max_wr = b->srq_entries - 1, .max_sge = 1 };
	struct recv_chain c;
	chain_init(&c, 1);
	for (uint64_t i = 0; v != RC_OWN && i < w.srqs; i++) {
		b->srq[i] = v == RC_SRQ ? ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = size }) :
			ibv_create_srq_ex(ctx, &(struct ibv_srq_init_attr_ex){
				.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
					     IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
				.attr = size, .srq_type = IBV_SRQT_XRC, .pd = pd, .xrcd = xrcd, .cq = b->cq });
		CHECK(b->srq[i]);
		for (unsigned n = 0; n < size.max_wr; n++)
			repost(b, &c, 0, 1, i << 32 | n);
	}

	struct ibv_qp_init_attr_ex init = {
		.qp_type = v == PLAIN ? IBV_QPT_XRC_SEND : IBV_QPT_RC, .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd,
		.send_cq = b->cq, .recv_cq = v == PLAIN ? NULL : b->cq, .srq = v == RC_SRQ ? b->srq[0] : NULL,
		.cap = { .max_send_wr = OPS, .max_send_sge = 1, .max_inline_data = w.inl ? INLINE_LEN : 0 } };
	if (v == RC_OWN)
		init.cap.max_recv_wr = RQ_ENTRIES, init.cap.max_recv_sge = 1;
	else if (w.srqs && v != RC_SRQ)
		init = (struct ibv_qp_init_attr_ex){ .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd };
	CHECK((b->qp = ibv_create_qp_ex(ctx, &init)));
	connect_qp(b->qp);
	for (unsigned n = 0; v == RC_OWN && n < size.max_wr; n++) {
		c.wr[0].wr_id = n, c.sge[0].addr = buf_addr(n);
		CHECK(!ibv_post_recv(b->qp, c.wr, &c.bad));
	}
	for (size_t i = 0; w.inl && i < sizeof b->payload; i++)
		b->payload[i / INLINE_LEN][i % INLINE_LEN] = draw(b);

	pthread_t thread;
	CHECK(v != TWO_THREADS || !pthread_create(&thread, NULL, second_thread, b));
	return b;
}

/* ---- The card ---- */

static const void *wqe_at(struct bench *b, int offset, int shift, uint64_t index)
{
	return (uint8_t *)b->sq_ring.buf.buf + offset + (index << shift);
}

static void check_buffer(const struct mlx4_wqe_data_seg *seg, uint64_t wr_id)
{
	CHECK(be32toh(seg->byte_count) == BUF_LEN && be32toh(seg->lkey) == LKEY && be64toh(seg->addr) == buf_addr(wr_id));
}

/* Like card_send. Returns the sum of the wr_ids. */
static uint64_t card_send_on_rc(struct bench *b, enum variant v)
{
	uint32_t opcode = v == WRITE_POST ? MLX4_OPCODE_RDMA_WRITE : MLX4_OPCODE_SEND;
	uint64_t sum = 0;
	for (unsigned i = 0; i < OPS; i++) {
		uint64_t n = b->sent++;
		const struct mlx4_wqe_ctrl_seg *ctrl = wqe_at(b, b->sq_ring.sq.offset, b->sq_ring.sq.wqe_shift, n % SQ_ENTRIES);
		const struct mlx4_wqe_raddr_seg *remote = (const void *)(ctrl + 1);
		bool signaled = v == SEND_POLL || send_signaled(n);
		CHECK(be32toh(ctrl->owner_opcode) == ((n & SQ_ENTRIES ? 1u << 31 : 0) | opcode));
		CHECK(be32toh(ctrl->srcrb_flags) == (signaled ? MLX4_WQE_CTRL_CQ_UPDATE : 0));
		CHECK(v != WRITE_POST || (be64toh(remote->raddr) == buf_addr(n) && be32toh(remote->rkey) == RKEY));
		check_buffer((const void *)(remote + (v == WRITE_POST)), n);
		if (signaled)
			card_complete(b, (struct mlx4_cqe){ .vlan_my_qpn = htobe32(SEND_QPN), .wqe_index = htobe16(n),
							    .owner_sr_opcode = MLX4_CQE_IS_SEND_MASK | opcode });
		sum += n;
	}
	return sum;
}

/* Like card_receive, for a QP's own queue. */
static uint64_t card_receive_own(struct bench *b)
{
	uint64_t sum = 0, *taken = &b->card_srq[0].taken;
	CHECK((uint16_t)(be32toh(*b->sq_ring.rdb) - *taken) == RQ_ENTRIES - 1);
	for (unsigned i = 0; i < OPS; i++, ++*taken) {
		uint64_t wr_id = *taken % (RQ_ENTRIES - 1);
		uint32_t len = 1 + draw(b) % BUF_LEN;
		check_buffer(wqe_at(b, b->sq_ring.rq.offset, b->sq_ring.rq.wqe_shift, *taken % RQ_ENTRIES), wr_id);
		card_complete(b, (struct mlx4_cqe){ .vlan_my_qpn = htobe32(SEND_QPN), .byte_cnt = htobe32(len),
						    .owner_sr_opcode = MLX4_RECV_OPCODE_SEND });
		sum += wr_id ^ len;
	}
	return sum;
}

/* ---- Rounds ---- */

static enum variant variant;

static double run_variant(const struct driver *d, struct bench *b)
{
	double ns;
	switch (variant) {
	case SEND_POLL:
		d->send(b);
		return timed(d->poll, b, card_send_on_rc(b, variant));
	case WRITE_POST:
		ns = timed(d->send, b, 0);
		card_send_on_rc(b, variant);
		d->reap_sends(b);
		return ns;
	case RC_OWN:
		return timed(d->cycle, b, card_receive_own(b));
	default:
		return run_round(d, b);
	}
}

static void measure_variant(struct ibv_device *device, const char *id, struct workload w, unsigned rounds)
{
	kernel.cqe_size = w.cqe, kernel.bf_reg_size = BF_REG_SIZE, kernel.next_srqn = FIRST_SRQN;
	struct bench *b = create_queues(ibv_open_device(device), w, variant);
	struct driver d = driver_of(variant);
	double *ns = calloc(WARMUP + rounds, sizeof *ns);
	CHECK(ns);
	find_cq_ring(b);
	b->recv_qpn = variant == RC_SRQ ? SEND_QPN : RECV_QPN;
	for (unsigned i = 0; i < w.srqs && b->srq[i]; i++)
		CHECK(!mlx4dv_init_obj(&(struct mlx4dv_obj){ .srq = { b->srq[i], &b->card_srq[i].ring } }, MLX4DV_OBJ_SRQ));
	if (variant != TWO_THREADS)
		CHECK(!mlx4dv_init_obj(&(struct mlx4dv_obj){ .qp = { b->qp, &b->sq_ring } }, MLX4DV_OBJ_QP));
	for (unsigned i = 0; i < WARMUP + rounds; i++)
		ns[i] = run_variant(&d, b);
	report("libmlx4", id, w, ns + WARMUP, rounds);
}

static void run_variants(void)
{
	static const struct { const char *id; enum variant variant; struct workload w; } all[] = {
		{ "send_poll/batch16/poll_cq", SEND_POLL, { .kind = SEND_POST } },
		{ "send_poll/batch16/ex", SEND_POLL, { .kind = SEND_POST, .ex = true } },
		{ "write_post/sge/chain1", WRITE_POST, { .kind = SEND_POST } },
		{ "rc_cycle/srq/poll_cq", RC_SRQ, { .kind = XRC_CYCLE, .srqs = 1 } },
		{ "rc_cycle/srq/ex", RC_SRQ, { .kind = XRC_CYCLE, .srqs = 1, .ex = true } },
		{ "rc_cycle/rq/poll_cq", RC_OWN, { .kind = XRC_CYCLE, .srqs = 1 } },
		{ "rc_cycle/rq/ex", RC_OWN, { .kind = XRC_CYCLE, .srqs = 1, .ex = true } },
		{ "xrc_poll/srqs64/threads2", TWO_THREADS, { .kind = XRC_POLL, .srqs = 64 } },
	};
	for (size_t i = 0; i < sizeof all / sizeof *all; i++) {
		struct workload w = all[i].w;
		w.batch = 16, w.chain = 1, w.cqe = 64, variant = all[i].variant;
		run_as(all[i].id, w);
	}
}

int main(int argc, char **argv)
{
	run.measure = measure_variant, run.each = run_variants;
	return peer_main(argc, argv);
}
