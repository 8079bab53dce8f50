const QUOTED = '"(?:[^"\\\\]|\\\\.)*"';

/** The engine's phrases for xDS resources, and what stands in their place in Linkerd. */
const PHRASES: readonly (readonly [RegExp, string])[] = [
  [new RegExp(`virtual host ${QUOTED} in RouteConfiguration (${QUOTED})`, 'g'), 'Service $1'],
  [
    new RegExp(`ClusterLoadAssignment (${QUOTED}) lists none`, 'g'),
    'the destination controller lists none for $1',
  ],
  [/\bCluster (?=")/g, 'Backend '],
  [/^no cluster asks for TLS$/, 'no endpoint is meshed, so calls are in plaintext'],
];

/** Puts one of the engine's messages in Linkerd's words. */
export function reword(text: string): string {
  return PHRASES.reduce((result, [phrase, words]) => result.replace(phrase, words), text);
}
