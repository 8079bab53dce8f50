import type * as wire from '../../wire/http-routes';
import type { Mirror } from '../model/http';
import type { Validation } from '../validation';
import { validateMutations } from './header-edits';
import { atMostOne, defined, unlessEmpty } from './reading';
import { trustsRewrites } from './route-action';
import { headerToRead, hostText } from './text';

export function validateMirrors(
  messages: readonly wire.MirrorPolicy[],
  check: Validation,
): readonly Mirror[] | undefined {
  return unlessEmpty(
    check.each('request_mirror_policies', messages, message => validateMirror(message, check)),
  );
}

function validateMirror(message: wire.MirrorPolicy, check: Validation): Mirror {
  const { cluster, clusterHeader, runtimeFraction, requestHeadersMutations: mutations } = message;
  atMostOne({ cluster, cluster_header: clusterHeader }, check);
  const hostRewrite = hostText('host_rewrite_literal', message.hostRewriteLiteral, check);
  return {
    ...(clusterHeader
      ? { clusterHeader: headerToRead('cluster_header', clusterHeader, check) }
      : { cluster: check.name('cluster', cluster) }),
    fraction: runtimeFraction
      ? check.fraction('runtime_fraction.default_value', runtimeFraction.defaultValue)
      : 1,
    marksHost: !message.disableShadowHostSuffixAppend && !hostRewrite,
    ...defined({
      fractionKey: runtimeFraction?.runtimeKey || undefined,
      hostRewrite,
      untrustedRewrite: hostRewrite && !trustsRewrites(check) ? true : undefined,
      requestHeaders: validateMutations('request_headers_mutations', mutations, check),
    }),
  };
}
