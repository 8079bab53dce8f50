// A Listener's `filter_chain_matcher`, which names a connection's filter chain. It is the generic
// matcher that RBAC reads, with inputs for what listener filters have learnt.
import type { ChainMatcher } from '../resources/model/listener';
import { wrongType } from '../resources/type-url';
import type { Validation } from '../resources/validation';
import { readName } from '../wire/fields';
import { xds } from '../wire/generated/rbac';
import { connectionRequest } from './connection';
import { Engine } from './rbac/engine';
import { Facts } from './rbac/facts';
import { type MatcherScope, unpack, validateMatcher } from './rbac/matcher';
import type { Subject } from './rbac/rules';

/** The engine reads the inputs that only a chain has as metadata, in this namespace. */
const INSPECTED = 'xds_mesh.inspected';
const INPUTS = new Map(
  ['TransportProtocol', 'ApplicationProtocol', 'SourceType'].map((name): [string, Subject] => [
    `envoy.extensions.matching.common_inputs.network.v3.${name}Input`,
    { kind: 'metadata', filter: INSPECTED, path: [name] },
  ]),
);

export function validateChainMatcher(bytes: Uint8Array, check: Validation): ChainMatcher {
  const scope: MatcherScope<string> = {
    isNetwork: true,
    inputs: INPUTS,
    readAction(action) {
      const { type, url, bytes } = unpack(action, check);
      if (type === 'google.protobuf.StringValue') return readName(bytes);
      return check.refuse('typed_config', wrongType(url, 'not StringValue'));
    },
  };
  const { skips } = check;
  const branches = validateMatcher(check.decode(xds.type.matcher.v3.Matcher, bytes), scope, check);
  // Neither answer to such a condition is the safe one, since either chain may be the laxer.
  if (check.skips > skips) check.refuse('', 'has a condition that cannot be evaluated');
  const engine = new Engine(branches, () => false);
  return (ends, { serverName, transportProtocol, applicationProtocols }, isLocal) => {
    const peer = { ...ends, secure: transportProtocol === 'tls', serverName, principals: [] };
    const metadata = new Map(ends.metadata).set(INSPECTED, {
      TransportProtocol: transportProtocol,
      ApplicationProtocol: applicationProtocols.map(name => `'${name}'`).join() || undefined,
      SourceType: isLocal ? 'local' : undefined,
    });
    return engine.match(new Facts({ request: connectionRequest(peer), metadata }, peer, false));
  };
}
