/** `io.linkerd.proxy.net.IPAddress`, from whichever API. */
interface WireAddress {
  readonly ipv4?: number | null;
  readonly ipv6?: { readonly first: bigint; readonly last: bigint } | null;
}

/** Unset if it holds no address. An IPv6 address is written in full. */
export function ipText(address: WireAddress | null | undefined): string | undefined {
  const { ipv4, ipv6 } = address ?? {};
  if (ipv4 != null) return [24, 16, 8, 0].map(shift => (ipv4 >>> shift) & 255).join('.');
  if (!ipv6) return undefined;
  const hex = ((ipv6.first << 64n) | ipv6.last).toString(16).padStart(32, '0');
  return hex.replace(/.{4}(?!$)/g, '$&:');
}
