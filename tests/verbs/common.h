/* What the programs here share. Each uses the first port of the device that its first argument names. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "%s:%d: %s (errno %d)\n", __FILE__, __LINE__, #holds, errno), _exit(1)))
#define REMOTE (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)

enum { PSN = 0x123, QKEY = 0x1111, PATIENCE = 120 };

static struct ibv_context *context;
static struct ibv_port_attr port;
/* For the paths that are made from now on. */
static uint8_t static_rate;

static inline struct ibv_context *open_device(const char *name)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	struct ibv_context *found = NULL;

	for (struct ibv_device **device = list; name && device && *device; device++)
		if (!strcmp(ibv_get_device_name(*device), name))
			found = ibv_open_device(*device);
	CHECK(found && !ibv_query_port(found, 1, &port));
	ibv_free_device_list(list);
	return found;
}

static inline struct ibv_ah_attr path_to(uint16_t lid, const union ibv_gid *gid)
{
	struct ibv_ah_attr path = { .dlid = lid, .sl = 1, .static_rate = static_rate, .port_num = 1, .is_global = gid != NULL };

	if (gid)
		path.grh = (struct ibv_global_route){ .dgid = *gid, .hop_limit = 2 };
	return path;
}

static inline void change(struct ibv_qp *qp, struct ibv_qp_attr *attr, enum ibv_qp_state state, int mask)
{
	attr->qp_state = state;
	CHECK(!ibv_modify_qp(qp, attr, IBV_QP_STATE | mask));
}

static inline void bring_up(struct ibv_qp *qp, struct ibv_qp *peer, const union ibv_gid *gid)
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

static inline void await_event(enum ibv_event_type type)
{
	for (int found = 0; !found;) {
		struct ibv_async_event event;

		CHECK(!ibv_get_async_event(context, &event));
		found = event.event_type == type;
		ibv_ack_async_event(&event);
	}
}

static inline struct ibv_wc next(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int found;

	for (time_t end = time(NULL) + PATIENCE; !(found = ibv_poll_cq(cq, 1, &wc)); sched_yield())
		CHECK(time(NULL) < end);
	CHECK(found == 1);
	return wc;
}
