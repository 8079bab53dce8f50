// What the router's own settings do with the `x-envoy-*` headers of an HTTP request.
import type { RouterConfig } from '../resources/listener/http-filters';
import { RETRY_CONDITIONS } from '../resources/route/retry';
import { GRPC_CODES } from '../resources/route/retry-policy';
import { wholeNumber } from '../routing/retry-conditions';
import type { Exchange, Refusal, Runnable } from './filter';

export const router: Runnable<RouterConfig | undefined> = {
  httpOnly: true,
  create(config) {
    if (!config) return undefined;
    const { strictHeaders, respectsExpectedTimeout } = config;
    const refusal = ({ request }: Exchange): Refusal | undefined => {
      const name = strictHeaders.find(name => !isValid(name, request.header(name)));
      const body = `invalid header '${name}'`;
      return name ? { httpStatus: 400, body, message: `The request has an ${body}` } : undefined;
    };
    return {
      onReroute: refusal,
      onRequest(exchange) {
        const refused = refusal(exchange);
        const expected = exchange.request.header('x-envoy-expected-rq-timeout-ms');
        if (respectsExpectedTimeout && expected !== undefined) {
          exchange.addRequestHeader?.('x-envoy-upstream-rq-timeout-ms', expected, true);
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
