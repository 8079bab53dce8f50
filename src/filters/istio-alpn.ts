// Istio's ALPN filter. A sidecar that also takes plaintext tells mutual TLS by these values.
import { ISTIO_ALPN } from '../resources/listener/http-filters';
import type { AlpnOverrides } from '../resources/model/tls';
import { validateUpstreamAlpn } from '../resources/tls/tls';
import { istio } from '../wire/generated/istio-alpn';
import type { FilterType } from './filter';

const { FilterConfig } = istio.envoy.config.filter.http.alpn.v2alpha1;
const { HTTP11, HTTP2 } = FilterConfig.Protocol;

export const istioAlpn: FilterType<AlpnOverrides> = {
  type: ISTIO_ALPN,
  sides: ['outbound'],
  parse(bytes, check) {
    const { alpnOverride } = check.decode(FilterConfig, bytes);
    const lists = check.each('alpn_override', alpnOverride, entry => ({
      protocol: entry.upstreamProtocol,
      values: validateUpstreamAlpn('alpn_override', entry.alpnOverride, check),
    }));
    const valuesFor = (wanted: typeof HTTP11 | typeof HTTP2): readonly string[] | undefined => {
      const values = lists.find(({ protocol }) => protocol === wanted)?.values;
      return values?.length ? values : undefined;
    };
    const [http1, http2] = [valuesFor(HTTP11), valuesFor(HTTP2)];
    return { http1, http2, key: JSON.stringify([http1, http2]) };
  },
  // The values belong to connections, which read them from the connection manager.
  create: () => undefined,
};
