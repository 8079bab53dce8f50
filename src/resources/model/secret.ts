import type { KeyPair, TrustPart } from './tls';

/** A token or a key. Printing or serializing it shows nothing. */
export interface SecretData {
  /** As UTF-8. If the secret names a file, this reads it, and throws an `XdsError` if it can't. */
  text(): string;
  bytes(): Buffer;
}

/** An SDS secret. Only a generic one offers its content. */
export type Secret =
  | {
      readonly kind: 'generic';
      readonly name: string;
      /** Unset if it has `secrets` instead. */
      readonly secret: SecretData | undefined;
      readonly secrets: ReadonlyMap<string, SecretData>;
    }
  | {
      readonly kind: 'certificate';
      readonly name: string;
      /** @internal */
      readonly pair: KeyPair;
    }
  | {
      readonly kind: 'validationContext';
      readonly name: string;
      /** @internal */
      readonly trust: TrustPart;
    };
