/*
 * Usage: same_work DEVICE [more]
 * Uses each verb once, so that two drivers can be compared by what they tell the card. ../same_work.rs takes the same
 * steps through the Rust API: keep them in step. With `more`, it goes on to what only this file does.
 */
#include "common.h"

enum { DEPTH = 16, RECEIVED = 1024, FAR = 2048, GROUP_LID = 0xc001 };

static const union ibv_gid group = { .raw = { 0xff, 0x12, [15] = 1 } };
static _Alignas(4096) char memory[4096];
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static struct ibv_xrcd *xrcd;

static struct ibv_sge entry(int offset, int len)
{
	return (struct ibv_sge){ (uintptr_t)memory + offset, len, mr->lkey };
}

static struct ibv_qp *create(enum ibv_qp_type type, struct ibv_srq *srq)
{
	struct ibv_qp_init_attr_ex init = { .qp_type = type, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd };
	int receives = type != IBV_QPT_XRC_SEND;

	if (type != IBV_QPT_XRC_RECV)
		init = (struct ibv_qp_init_attr_ex){
			.qp_type = type, .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd, .srq = srq,
			.send_cq = cq, .recv_cq = receives ? cq : NULL,
			.cap = { DEPTH, receives ? DEPTH : 0, 2, receives ? 2 : 0, 60 },
		};
	struct ibv_qp *qp = ibv_create_qp_ex(context, &init);

	CHECK(qp);
	return qp;
}

static void await(int completions)
{
	while (completions--)
		CHECK(next(cq).status == IBV_WC_SUCCESS);
}

static void post_receives(struct ibv_qp *qp, struct ibv_srq *srq, int count)
{
	struct ibv_sge buffer = entry(RECEIVED, 256);
	struct ibv_recv_wr wr = { .sg_list = &buffer, .num_sge = 1 }, *bad;

	while (count--)
		CHECK(!(srq ? ibv_post_srq_recv(srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad)));
}

/* Posts `wr` with the first `len` bytes of memory, in two entries if it is a plain send. */
static void post(struct ibv_qp *qp, struct ibv_send_wr wr, enum ibv_wr_opcode opcode, int len, int flags)
{
	struct ibv_sge list[2] = { entry(0, len), entry(len, len) };
	struct ibv_send_wr *bad;

	wr.opcode = opcode;
	wr.send_flags = IBV_SEND_SIGNALED | flags;
	wr.sg_list = list;
	wr.num_sge = opcode == IBV_WR_SEND ? 2 : opcode != IBV_WR_BIND_MW;
	wr.imm_data = htonl(0x11223344);
	CHECK(!ibv_post_send(qp, &wr, &bad));
}

/*
 * Leaves 7 completions of its last 4 requests.
 *
 * A WQE is valid before it is marked for BlueFlame, and an earlier doorbell can make the card fetch it in between. That does
 * no harm, but changes the trace. So the inline send waits for an idle queue, and is not the first, whose index is 0.
 */
static void sends_and_writes(struct ibv_qp *qp, uint32_t srqn)
{
	struct ibv_send_wr wr = { .wr.rdma = { (uintptr_t)memory + FAR, mr->rkey }, .qp_type.xrc.remote_srqn = srqn };

	post(qp, wr, IBV_WR_RDMA_WRITE, 64, 0);
	await(1);
	post(qp, wr, IBV_WR_SEND_WITH_IMM, 60, IBV_SEND_INLINE | IBV_SEND_SOLICITED);
	post(qp, wr, IBV_WR_SEND, 32, 0);
	post(qp, wr, IBV_WR_RDMA_WRITE, 64, 0);
	post(qp, wr, IBV_WR_RDMA_WRITE_WITH_IMM, 64, 0);
}

static void reads_and_atomics(struct ibv_qp *qp, uint32_t srqn)
{
	struct ibv_send_wr wr = { .wr.rdma = { (uintptr_t)memory + FAR, mr->rkey }, .qp_type.xrc.remote_srqn = srqn };
	uint64_t *word = (uint64_t *)(memory + FAR), *old = (uint64_t *)memory;

	*word = 1;
	post(qp, wr, IBV_WR_RDMA_READ, 64, IBV_SEND_FENCE);
	wr.wr.atomic = (typeof(wr.wr.atomic)){ (uintptr_t)word, 1, 2, mr->rkey };
	post(qp, wr, IBV_WR_ATOMIC_CMP_AND_SWP, 8, 0);
	wr.wr.atomic.compare_add = 3;
	post(qp, wr, IBV_WR_ATOMIC_FETCH_AND_ADD, 8, 0);
	await(3);
	CHECK(*old == 2 && *word == 5);
}

static void connected(enum ibv_qp_type type, const union ibv_gid *gid)
{
	struct ibv_qp *near = create(type, NULL), *far = create(type, NULL);
	struct ibv_qp_attr attr = { .en_sqd_async_notify = 1 };

	bring_up(near, far, gid);
	bring_up(far, near, gid);
	post_receives(far, NULL, 3);
	sends_and_writes(near, 0);
	/* The completions must come through a resize. */
	CHECK(!ibv_resize_cq(cq, type == IBV_QPT_RC ? 255 : 127));
	await(7);
	if (type == IBV_QPT_RC) {
		reads_and_atomics(near, 0);
		change(near, &attr, IBV_QPS_SQD, IBV_QP_EN_SQD_ASYNC_NOTIFY);
		await_event(IBV_EVENT_SQ_DRAINED);
		change(near, &attr, IBV_QPS_RTS, 0);
		change(near, &attr, IBV_QPS_ERR, 0);
	}
	CHECK(!ibv_destroy_qp(near) && !ibv_destroy_qp(far));
}

static void shared(int xrc)
{
	struct ibv_srq_init_attr_ex init = {
		.attr = { .max_wr = 15, .max_sge = 1 }, .pd = pd, .xrcd = xrcd, .cq = cq,
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | (xrc ? IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ : 0),
		.srq_type = xrc ? IBV_SRQT_XRC : IBV_SRQT_BASIC,
	};
	struct ibv_srq *srq = ibv_create_srq_ex(context, &init);
	uint32_t srqn = 0;

	CHECK(srq && (!xrc || !ibv_get_srq_num(srq, &srqn)));
	struct ibv_qp *near = xrc ? create(IBV_QPT_XRC_SEND, NULL) : create(IBV_QPT_RC, NULL);
	struct ibv_qp *far = xrc ? create(IBV_QPT_XRC_RECV, NULL) : create(IBV_QPT_RC, srq);

	bring_up(near, far, NULL);
	bring_up(far, near, NULL);
	post_receives(NULL, srq, 3);
	init.attr.srq_limit = 2;
	CHECK(!ibv_modify_srq(srq, &init.attr, IBV_SRQ_LIMIT));
	sends_and_writes(near, srqn);
	await(7);
	await_event(IBV_EVENT_SRQ_LIMIT_REACHED);
	CHECK(!ibv_query_srq(srq, &init.attr) && init.attr.srq_limit == 0);
	reads_and_atomics(near, srqn);
	CHECK(!ibv_destroy_qp(near) && !ibv_destroy_qp(far) && !ibv_destroy_srq(srq));
}

static void datagrams(void)
{
	struct ibv_qp *qp = create(IBV_QPT_UD, NULL);
	struct ibv_ah_attr own = path_to(port.lid, NULL), all = path_to(GROUP_LID, &group);
	struct ibv_send_wr unicast = { .wr.ud = { ibv_create_ah(pd, &own), qp->qp_num, QKEY } };
	struct ibv_send_wr multicast = { .wr.ud = { ibv_create_ah(pd, &all), 0xffffff, QKEY } };

	bring_up(qp, qp, NULL);
	CHECK(unicast.wr.ud.ah && multicast.wr.ud.ah && !ibv_attach_mcast(qp, &group, GROUP_LID));
	post_receives(qp, NULL, 2);
	post(qp, unicast, IBV_WR_SEND_WITH_IMM, 60, IBV_SEND_INLINE | IBV_SEND_SOLICITED);
	post(qp, multicast, IBV_WR_SEND, 32, 0);
	await(4);
	CHECK(!memcmp(memory + RECEIVED + 24, &group, 16) && !memcmp(memory + RECEIVED + 40, memory, 64));
	CHECK(!ibv_detach_mcast(qp, &group, GROUP_LID) && !ibv_destroy_qp(qp));
}

/* Only the kernel can register a region by a WQE, but anyone can invalidate one. */
static void invalidation(void)
{
	struct ibv_qp *qp = create(IBV_QPT_RC, NULL);
	struct ibv_send_wr wr = { .opcode = IBV_WR_LOCAL_INV, .send_flags = IBV_SEND_SIGNALED, .invalidate_rkey = mr->rkey }, *bad;

	bring_up(qp, qp, NULL);
	CHECK(!ibv_post_send(qp, &wr, &bad));
	await(1);
}

static void windows(void)
{
	struct ibv_mr *whole = ibv_reg_mr(pd, memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
	struct ibv_mw *one = ibv_alloc_mw(pd, IBV_MW_TYPE_1), *two = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
	struct ibv_qp *qp = create(IBV_QPT_RC, NULL);
	struct ibv_mw_bind bind = { 0, IBV_SEND_SIGNALED, { whole, (uintptr_t)memory + FAR, 64, REMOTE } };

	CHECK(whole && one && two);
	struct ibv_send_wr wr = { .bind_mw = { two, ibv_inc_rkey(two->rkey), bind.bind_info } };

	bring_up(qp, qp, NULL);
	CHECK(!ibv_bind_mw(qp, one, &bind));
	wr.bind_mw.bind_info.mw_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_ZERO_BASED;
	post(qp, wr, IBV_WR_BIND_MW, 0, 0);
	post(qp, (struct ibv_send_wr){ .wr.rdma = { (uintptr_t)memory + FAR, one->rkey } }, IBV_WR_RDMA_WRITE, 64, 0);
	post(qp, (struct ibv_send_wr){ .wr.rdma = { 0, wr.bind_mw.rkey } }, IBV_WR_RDMA_WRITE, 64, 0);
	await(4);
	CHECK(!ibv_destroy_qp(qp) && !ibv_dealloc_mw(one) && !ibv_dealloc_mw(two) && !ibv_dereg_mr(whole));
}

static void timestamps(void)
{
	struct ibv_cq_init_attr_ex init = { .cqe = 127, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP };
	struct ibv_cq_ex *stamped = ibv_create_cq_ex(context, &init);

	CHECK(stamped && !ibv_destroy_cq(ibv_cq_ex_to_cq(stamped)));
}

int main(int argc, char **argv)
{
	struct ibv_xrcd_init_attr domain = { IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT };
	struct ibv_modify_cq_attr moderation = { IBV_CQ_ATTR_MODERATE, { .cq_count = 4, .cq_period = 100 } };
	union ibv_gid gid;

	context = open_device(argv[1]);
	CHECK(!ibv_query_gid(context, 1, 0, &gid));
	CHECK((pd = ibv_alloc_pd(context)) && (xrcd = ibv_open_xrcd(context, &domain)));
	CHECK((mr = ibv_reg_mr(pd, memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE | REMOTE)));
	CHECK((cq = ibv_create_cq(context, 127, NULL, NULL, 0)) && !ibv_modify_cq(cq, &moderation));
	memset(memory, 0x5a, 128);

	connected(IBV_QPT_RC, NULL);
	connected(IBV_QPT_UC, &gid);
	shared(0);
	shared(1);
	datagrams();
	if (argc > 2) {
		windows();
		timestamps();
		static_rate = IBV_RATE_2_5_GBPS;
		connected(IBV_QPT_UC, NULL);
		datagrams();
	}
	invalidation();
	return 0;
}
