/** A `linkerd:` target is Linkerd's, and so is any target with `--linkerd`. */
export function isLinkerd(target: string | undefined, options: { linkerd?: boolean }): boolean {
  return options.linkerd === true || /^linkerd:\//.test(target ?? '');
}
