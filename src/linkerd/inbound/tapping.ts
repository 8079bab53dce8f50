// Tells a tap of a request, and of what becomes of it. None of this runs unless someone is tapping.
import { type OutgoingHttpHeaders, ServerResponse } from 'node:http';
import type { ServerHttp2Stream } from 'node:http2';
import { Http1Request } from '../../inbound/http1';
import { Http2Request } from '../../inbound/http2';
import type { InboundRequest } from '../../inbound/request';
import type { TapHeaders, TappedExchange, TapRegistry } from '../tap/registry';
import type { PolicyRoute, PortPolicy } from './policy';

type Header = readonly [name: string, value: string];

const CANCEL = 8;

export function tapRequest(
  taps: TapRegistry,
  request: InboundRequest,
  port: number,
  { labels }: PortPolicy,
  route: PolicyRoute | undefined,
): void {
  const { method, authority, path, headers, peer } = request;
  const identity = peer.principals[0];
  const source = {
    tls: peer.secure ? 'true' : 'no_identity',
    ...(identity && { client_id: identity }),
  };
  const server = Object.entries(labels).map(([key, value]): Header => [`srv_${key}`, value]);
  const tap = taps.begin({
    direction: 'inbound',
    source: { ip: peer.remoteAddress, port: peer.remotePort, labels: source },
    destination: { ip: peer.localAddress, port, labels: Object.fromEntries(server) },
    routeLabels: route?.labels ?? {},
    method,
    scheme: 'http',
    authority,
    path,
    headers: () => headers.pairs().filter(([name]) => !name.startsWith(':')),
  });
  if (tap && request instanceof Http2Request) tapStream(request.stream, tap);
  if (tap && request instanceof Http1Request) tapResponse(request, tap);
}

const listed =
  (headers: OutgoingHttpHeaders): TapHeaders =>
  () =>
    Object.entries(headers)
      .filter(([name]) => !name.startsWith(':'))
      .flatMap(([name, values]) => [values ?? []].flat().map((one): Header => [name, `${one}`]));

/** Calls `listener` with the arguments of each call of a method that returns. */
function after(target: object, method: string, listener: (...given: unknown[]) => void): void {
  const methods = target as Record<string, (...given: unknown[]) => unknown>;
  const original = methods[method];
  methods[method] = (...given) => {
    const result = original?.apply(target, given);
    listener(...given);
    return result;
  };
}

function countBytes(body: object, tap: TappedExchange): void {
  const count = (chunk: unknown, encoding: unknown): void => {
    if (chunk instanceof Uint8Array) tap.data(chunk.length);
    else if (typeof chunk === 'string') tap.data(Buffer.byteLength(chunk, encoding as 'utf8'));
  };
  after(body, 'write', count);
  after(body, 'end', count);
}

function tapStream(stream: ServerHttp2Stream, tap: TappedExchange): void {
  after(stream, 'respond', () =>
    tap.response(Number(stream.sentHeaders[':status']), listed(stream.sentHeaders)),
  );
  countBytes(stream, tap);
  stream.once('close', () => {
    const { sentHeaders, sentTrailers, rstCode } = stream;
    const code = (sentTrailers ?? sentHeaders)?.['grpc-status'];
    tap.end({
      grpcStatus: code === undefined ? undefined : Number(code),
      resetCode: rstCode || (sentHeaders ? undefined : CANCEL),
      trailers: sentTrailers && listed(sentTrailers),
    });
  });
}

function tapResponse(request: Http1Request, tap: TappedExchange): void {
  request.editResponse(({ status, headers }) => tap.response(status, () => headers.pairs()));
  if (request.reply instanceof ServerResponse) countBytes(request.reply, tap);
  request.onEnd(({ error }) => tap.end(error ? { resetCode: CANCEL } : {}));
}
