/*
 * Usage: same_work DEVICE
 * Uses each verb once through rdma-core, on the device's first port. ../same_work.rs takes the same
 * steps through our driver, so that the two can be compared. Keep them in step.
 */
#include <arpa/inet.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #holds), exit(1)))
#define REMOTE (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)

enum { DEPTH = 16, PSN = 0x123, QKEY = 0x1111, RECEIVED = 1024, FAR = 2048, GROUP_LID = 0xc001 };

static const union ibv_gid group = { .raw = { 0xff, 0x12, [15] = 1 } };
static _Alignas(4096) char memory[4096];
static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static struct ibv_xrcd *xrcd;
static struct ibv_port_attr port;

static struct ibv_sge entry(int offset, int len)
{
	return (struct ibv_sge){ (uintptr_t)memory + offset, len, mr->lkey };
}

static struct ibv_ah_attr path_to(uint16_t lid, const union ibv_gid *gid)
{
	struct ibv_ah_attr path = { .dlid = lid, .sl = 1, .port_num = 1, .is_global = gid != NULL };

	if (gid)
		path.grh = (struct ibv_global_route){ .dgid = *gid, .hop_limit = 2 };
	return path;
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

static void change(struct ibv_qp *qp, struct ibv_qp_attr *attr, enum ibv_qp_state state, int mask)
{
	attr->qp_state = state;
	CHECK(!ibv_modify_qp(qp, attr, IBV_QP_STATE | mask));
}

static void bring_up(struct ibv_qp *qp, struct ibv_qp *peer, const union ibv_gid *gid)
{
	enum ibv_qp_type type = qp->qp_type;
	int ud = type == IBV_QPT_UD, uc = type == IBV_QPT_UC;
	int serves = type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV, asks = type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND;
	struct ibv_qp_attr attr = {
		.port_num = 1, .qkey = QKEY, .qp_access_flags = uc ? IBV_ACCESS_REMOTE_WRITE : serves ? REMOTE : 0,
		.ah_attr = path_to(port.lid, gid), .path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp_num,
		.rq_psn = PSN, .sq_psn = PSN, .max_dest_rd_atomic = 4, .max_rd_atomic = 4,
		.min_rnr_timer = 12, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
	};

	change(qp, &attr, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS));
	change(qp, &attr, IBV_QPS_RTR, (ud ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
	       (serves ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0));
	change(qp, &attr, IBV_QPS_RTS, IBV_QP_SQ_PSN | (serves || asks ? IBV_QP_TIMEOUT : 0) |
	       (asks ? IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0));
}

static void await(int completions)
{
	for (time_t end = time(NULL) + 20; completions > 0; CHECK(time(NULL) < end)) {
		struct ibv_wc wc;
		int found = ibv_poll_cq(cq, 1, &wc);

		CHECK(found == 0 || (found == 1 && wc.status == IBV_WC_SUCCESS));
		completions -= found;
	}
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
	wr.num_sge = opcode == IBV_WR_SEND ? 2 : 1;
	wr.imm_data = htonl(0x11223344);
	CHECK(!ibv_post_send(qp, &wr, &bad));
}

/* Leaves 7 completions of its 4 requests. */
static void sends_and_writes(struct ibv_qp *qp, uint32_t srqn)
{
	struct ibv_send_wr wr = { .wr.rdma = { (uintptr_t)memory + FAR, mr->rkey }, .qp_type.xrc.remote_srqn = srqn };

	post(qp, wr, IBV_WR_SEND, 32, 0);
	post(qp, wr, IBV_WR_SEND_WITH_IMM, 60, IBV_SEND_INLINE | IBV_SEND_SOLICITED);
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

static void await_event(enum ibv_event_type type)
{
	for (int found = 0; !found;) {
		struct ibv_async_event event;

		CHECK(!ibv_get_async_event(context, &event));
		found = event.event_type == type;
		ibv_ack_async_event(&event);
	}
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

int main(int argc, char **argv)
{
	struct ibv_xrcd_init_attr domain = { IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT };
	struct ibv_modify_cq_attr moderation = { IBV_CQ_ATTR_MODERATE, { .cq_count = 4, .cq_period = 100 } };
	union ibv_gid gid;

	for (struct ibv_device **device = ibv_get_device_list(NULL); argc == 2 && device && *device; device++)
		if (!strcmp(ibv_get_device_name(*device), argv[1]))
			context = ibv_open_device(*device);
	CHECK(context && !ibv_query_port(context, 1, &port) && !ibv_query_gid(context, 1, 0, &gid));
	CHECK((pd = ibv_alloc_pd(context)) && (xrcd = ibv_open_xrcd(context, &domain)));
	CHECK((mr = ibv_reg_mr(pd, memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE | REMOTE)));
	CHECK((cq = ibv_create_cq(context, 127, NULL, NULL, 0)) && !ibv_modify_cq(cq, &moderation));
	memset(memory, 0x5a, 128);

	connected(IBV_QPT_RC, NULL);
	connected(IBV_QPT_UC, &gid);
	shared(0);
	shared(1);
	datagrams();
	invalidation();
	return 0;
}
