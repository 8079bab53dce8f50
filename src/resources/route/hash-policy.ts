import type * as wire from '../../wire/config';
import { validateRegex } from '../matchers';
import type { HashPolicy } from '../model/routes';
import type { Validation } from '../validation';

const CHANNEL_ID = 'io.grpc.channel_id';

/** Policies of kinds that a gRPC call has nothing for are passed over (gRFC A42). */
export function validateHashPolicies(
  messages: readonly wire.HashPolicy[],
  check: Validation,
): readonly HashPolicy[] {
  const policies = check.each('hash_policy', messages, message => validatePolicy(message, check));
  return policies.filter(policy => policy !== undefined);
}

export function validatePolicy(
  { header, filterState, terminal }: wire.HashPolicy,
  check: Validation,
): HashPolicy | undefined {
  if (filterState?.key === CHANNEL_ID) return { kind: 'channel', terminal };
  if (filterState) check.skip('filter_state');
  if (!header) return undefined;
  const { pattern, substitution = '' } = header.regexRewrite ?? {};
  const regex = pattern && validateRegex('header.regex_rewrite.pattern', pattern, check);
  const rewrite = regex ? { regex, substitution } : undefined;
  return { kind: 'header', name: header.headerName.toLowerCase(), rewrite, terminal };
}
