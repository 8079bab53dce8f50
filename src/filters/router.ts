// What the router's own settings do with the `x-envoy-*` headers of an HTTP request.
import { type RouterConfig, routerParser } from '../resources/listener/http-filters';
import { GRPC_CODES, RETRY_CONDITIONS } from '../resources/route/retry';
import { wholeNumber } from '../routing/retry-conditions';
import type { Refusal, Stream } from '../routing/stream';
import type { FilterType } from './filter';

export const router: FilterType<RouterConfig | undefined> = {
  ...routerParser,
  httpOnly: true,
  create(config) {
    if (!config?.respectsExpectedTimeout && !config?.strictHeaders.length) return undefined;
    const { strictHeaders, respectsExpectedTimeout } = config;
    const refusal = ({ request }: Stream): Refusal | undefined => {
      const name = strictHeaders.find(name => !isValid(name, request.header(name)));
      const body = `invalid header '${name}'`;
      return name ? { httpStatus: 400, body, message: `The request has an ${body}` } : undefined;
    };
    return {
      onReroute: refusal,
      onRequest(stream) {
        const refused = refusal(stream);
        const expected = stream.request.header('x-envoy-expected-rq-timeout-ms');
        if (respectsExpectedTimeout && expected !== undefined) {
          stream.request.headers.set('x-envoy-upstream-rq-timeout-ms', expected);
        }
        return refused;
      },
    };
  },
};

function isValid(name: string, value: string | undefined): boolean {
  if (value === undefined) return true;
  if (!name.endsWith('-on')) return wholeNumber(value) !== undefined;
  const isGrpc = name === 'x-envoy-retry-grpc-on';
  const words = value.match(/[^\s,]+/g) ?? [];
  return words.every(word => RETRY_CONDITIONS.has(word) && GRPC_CODES.has(word) === isGrpc);
}
