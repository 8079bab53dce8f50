// What istiod says of a cluster in its metadata, which Istio's telemetry filters read.
import type { IstioCluster } from '../../util/environment';
import type * as wire from '../../wire/config';

export function readIstioMetadata({ metadata }: wire.Cluster): IstioCluster | undefined {
  const fields = metadata?.filterMetadata.istio?.fields;
  if (!fields) return undefined;
  const service = fields.services?.listValue?.values[0]?.structValue?.fields;
  const host = service?.host?.stringValue ?? '';
  return {
    host,
    name: service?.name?.stringValue ?? host.replace(/\..*/s, ''),
    namespace: service?.namespace?.stringValue ?? '',
    isExternal: fields.external?.boolValue === true,
    disablesExchange: fields.disable_mx?.boolValue === true,
  };
}
