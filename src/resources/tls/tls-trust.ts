// Which peers a TLS context believes.
import type * as wire from '../../wire/tls';
import { validateString } from '../matchers';
import type { FixedRoots, SanMatcher, SecretRef, Trust, TrustPart } from '../model/tls';
import type { Validation } from '../validation';
import { type TlsScope, validateProvider, validateTrustedCa, withSecret } from './tls-secrets';

/** By the number of `san_type`. */
const SAN_TYPES = [undefined, 'EMAIL', 'DNS', 'URI', 'IP_ADDRESS', 'OTHER_NAME'] as const;

/** Unset if the context says nothing about its peer, as an empty validation context does. */
export function validateTrust(
  message: wire.CommonTlsContext,
  scope: TlsScope,
  check: Validation,
): Trust | undefined {
  const combined = message.combinedValidationContext;
  const parts = combined
    ? check.within('combined_validation_context', () =>
        readParts('default_validation_context', combined.defaultValidationContext, combined),
      )
    : readParts('validation_context', message.validationContext, message);
  const fixed = parts.filter((part): part is TrustPart => !('kind' in part));
  const dynamic = parts.find(part => 'kind' in part);
  if (dynamic) return { roots: { ...dynamic, defaults: fixed }, names: [] };
  const { roots, names } = mergeTrust(fixed);
  if (!roots && names.length === 0) return undefined;
  if (!roots) check.reject('', 'has no trusted_ca, so the peer could not be verified');
  return { roots, names };

  function readParts(
    field: string,
    inline: wire.ValidationContext | null | undefined,
    others: NonNullable<typeof combined> | wire.CommonTlsContext,
  ): (TrustPart | SecretRef)[] {
    const found: (TrustPart | SecretRef)[] = [];
    const provider = others.validationContextCertificateProviderInstance;
    if (provider) {
      const path = 'validation_context_certificate_provider_instance';
      found.push({ roots: validateProvider(path, provider, scope, check) });
    }
    if (inline) found.push(check.within(field, () => validatePart(inline, scope, check)));
    const secret = others.validationContextSdsSecretConfig;
    if (secret) {
      found.push(
        check.within('validation_context_sds_secret_config', () =>
          withSecret(secret, scope, check, ({ validationContext: context }) =>
            check.within('validation_context', () =>
              validatePart(context ?? check.reject('', 'is required'), scope, check),
            ),
          ),
        ),
      );
    }
    return found;
  }
}

/** Envoy merges them as protobuf does: the last roots win, and lists are joined. */
export function mergeTrust(parts: readonly TrustPart[]): {
  roots: FixedRoots | undefined;
  names: readonly SanMatcher[];
} {
  const typed = parts.flatMap(part => part.typed ?? []);
  return {
    roots: parts.findLast(part => part.roots)?.roots,
    names: typed.length > 0 ? typed : parts.flatMap(part => part.plain ?? []),
  };
}

export function validatePart(
  message: wire.ValidationContext,
  scope: TlsScope,
  check: Validation,
): TrustPart {
  if (message.requireSignedCertificateTimestamp?.value) {
    check.reject('require_signed_certificate_timestamp', 'is not supported');
  }
  if (message.maxVerifyDepth) check.reject('max_verify_depth', 'is not supported');
  if (message.allowExpiredCertificate)
    check.reject('allow_expired_certificate', 'is not supported');
  if (Number(message.trustChainVerification) !== 0) {
    check.reject('trust_chain_verification', 'must be VERIFY_TRUST_CHAIN');
  }
  return {
    roots: validateRoots(message, scope, check),
    typed: check.each('match_typed_subject_alt_names', message.matchTypedSubjectAltNames, item =>
      validateSanMatcher(item, check),
    ),
    plain: check.each('match_subject_alt_names', message.matchSubjectAltNames, item => ({
      matcher: validateString(item, check),
    })),
  };
}

function validateRoots(
  message: wire.ValidationContext,
  scope: TlsScope,
  check: Validation,
): FixedRoots | undefined {
  const provider = message.caCertificateProviderInstance;
  if (provider) return validateProvider('ca_certificate_provider_instance', provider, scope, check);
  if (message.trustedCa) return validateTrustedCa(message.trustedCa, check);
  return message.systemRootCerts ? { kind: 'system' } : undefined;
}

function validateSanMatcher(message: wire.SanMatcher, check: Validation): SanMatcher {
  const { sanType, oid, matcher: condition } = message;
  const type = SAN_TYPES[sanType];
  if (!type) check.reject('san_type', 'must be EMAIL, DNS, URI, IP_ADDRESS or OTHER_NAME');
  if (!condition) check.reject('matcher', 'is required');
  const matcher = check.within('matcher', () => validateString(condition, check));
  if (type !== 'OTHER_NAME') return { type, matcher };
  if (oid.length > 1000 || !/^[0-2](\.(0|[1-9]\d*))+$/.test(oid)) {
    check.reject('oid', 'must be an object identifier, such as 1.3.6.1.4.1.311.20.2.3');
  }
  return { type, oid, matcher };
}
