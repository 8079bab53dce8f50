// The Check method of grpc.health.v1.Health, whose two messages have one field each.
import { status as Code } from '@grpc/grpc-js';
import { Reader, Writer } from 'protobufjs/minimal';
import type { GrpcProbe } from '../../resources/model/health-checks';
import { Http2Client } from './http2-client';
import { failed, PASSED, type Probe, type ProbeTarget, type Result } from './probe';
import { addHeaders, hostOf, type Request, type Response, USER_AGENT } from './request';

const SERVICE_TAG = (1 << 3) | 2;
const STATUS_TAG = 1 << 3;
const STATUSES = ['UNKNOWN', 'SERVING', 'NOT_SERVING', 'SERVICE_UNKNOWN'];
/** A flag for compression, and the message's length. */
const PREFIX_BYTES = 5;
const MAX_RESPONSE_BYTES = 16 * 1024;

export function grpcProbe(config: GrpcProbe, target: ProbeTarget): Probe {
  const client = new Http2Client(target);
  const message = Writer.create().uint32(SERVICE_TAG).string(config.serviceName).finish();
  const body = Buffer.concat([Buffer.alloc(PREFIX_BYTES), message]);
  body.writeUInt32BE(message.length, 1);
  const added = addHeaders(new Map([['user-agent', USER_AGENT]]), config.addHeaders, target);
  const request: Request = {
    method: 'POST',
    host: hostOf(config.host, target),
    path: '/grpc.health.v1.Health/Check',
    headers: { ...added, 'content-type': 'application/grpc', te: 'trailers' },
    body,
    limit: MAX_RESPONSE_BYTES,
  };
  return {
    run: async signal => judge(await client.send(request, signal)),
    disconnect: () => client.disconnect(),
  };
}

function judge({ status, headers, trailers, body }: Response): Result {
  if (status !== 200) return failed(`it answered with HTTP status ${status}`);
  if (body.length === MAX_RESPONSE_BYTES)
    return failed(`its answer is over the limit of ${MAX_RESPONSE_BYTES} bytes`);
  const code = trailers['grpc-status'] ?? headers['grpc-status'];
  // As when the stream is reset halfway.
  if (code === undefined) return failed('its answer has no gRPC status', true);
  if (code !== '0')
    return failed(`it answered with gRPC status ${Code[Number(code)] ?? 'UNKNOWN'}`);
  const serving = servingStatusIn(body);
  if (!serving) return failed('its answer is not a HealthCheckResponse');
  return serving === 'SERVING' ? PASSED : failed(`it answered ${serving}`);
}

function servingStatusIn(body: Buffer): string | undefined {
  try {
    if (body[0] !== 0 || body.readUInt32BE(1) !== body.length - PREFIX_BYTES) return undefined;
    const reader = Reader.create(body.subarray(PREFIX_BYTES));
    let status = 0;
    while (reader.pos < reader.len) {
      const tag = reader.uint32();
      if (tag === STATUS_TAG) status = reader.int32();
      else reader.skipType(tag & 7);
    }
    return STATUSES[status] ?? 'UNKNOWN';
  } catch {
    return undefined;
  }
}
