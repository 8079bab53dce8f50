// Why a token is not accepted. The codes and texts are Envoy's, which callers and rules rely on.

/** It is also the value of `failed_status_in_metadata`. */
export interface Failure {
  readonly code: number;
  readonly message: string;
}

export const MAX_TOKEN_BYTES = 16_000;
/** Each token may cost a signature check, so one requirement looks at no more than this many. */
export const MAX_TOKENS = 16;

const failure = (code: number, message: string): Failure => Object.freeze({ code, message });
const badClaim = (code: number, claim: string, kind: string): Failure =>
  failure(code, `Jwt payload [${claim}] field is not ${kind}`);
const badTime = (code: number, claim: string): Record<'type' | 'range', Failure> => ({
  type: badClaim(code, claim, 'an integer'),
  range: badClaim(code + 1, claim, 'a positive 64 bit integer'),
});

export const MISSING = failure(1, 'Jwt is missing');
export const NOT_YET_VALID = failure(2, 'Jwt not yet valid');
export const EXPIRED = failure(3, 'Jwt is expired');
export const BAD_FORMAT = failure(
  4,
  'Jwt is not in the form of Header.Payload.Signature with two dots and 3 sections',
);
export const BAD_HEADER_ENCODING = failure(5, 'Jwt header is an invalid Base64url encoded');
export const BAD_HEADER_JSON = failure(6, 'Jwt header is an invalid JSON');
export const BAD_ALGORITHM = failure(7, 'Jwt header [alg] field is required and must be a string');
export const UNSUPPORTED_ALGORITHM = failure(8, 'Jwt header [alg] is not supported');
export const BAD_KEY_ID = failure(9, 'Jwt header [kid] field is not a string');
export const BAD_PAYLOAD_ENCODING = failure(10, 'Jwt payload is an invalid Base64url encoded');
export const BAD_PAYLOAD_JSON = failure(11, 'Jwt payload is an invalid JSON');
export const BAD_ISSUER = badClaim(12, 'iss', 'a string');
export const BAD_SUBJECT = badClaim(13, 'sub', 'a string');
export const BAD_TIMES = {
  iat: badTime(14, 'iat'),
  nbf: badTime(16, 'nbf'),
  exp: badTime(18, 'exp'),
};
export const BAD_ID = badClaim(20, 'jti', 'a string');
export const BAD_AUDIENCE = badClaim(21, 'aud', 'a string or string list');
export const BAD_SIGNATURE_ENCODING = failure(22, 'Jwt signature is an invalid Base64url encoded');
export const UNKNOWN_ISSUER = failure(24, 'Jwt issuer is not configured');
export const AUDIENCE_NOT_ALLOWED = failure(25, 'Audiences in Jwt are not allowed');
export const NOT_VERIFIED = failure(26, 'Jwt verification fails');
export const NO_SUCH_KEY = failure(32, "Jwks doesn't have key to match kid or alg from Jwt");
export const FETCH_FAILED = failure(40, 'Jwks remote fetch is failed');

// Envoy has no failures like these three, so each takes the code of the nearest.
export const TOO_LONG = failure(4, `Jwt is longer than ${MAX_TOKEN_BYTES} bytes`);
export const TOO_MANY = failure(4, `The request has more than ${MAX_TOKENS} Jwts`);
export const UNFIT_CLAIM = failure(26, 'Jwt has a claim that a header cannot hold');
