"""The page's style sheet. Every rule is under ``.fd``, since the other tabs share the document."""

STYLE = """
.fd{--ink:#1d2330;--soft:#5f6878;--rule:#e1e4ea;--pale:#f6f7f9;--main:#6b3fd4;--tint:#c9b9f1;--good:#17753f;
--slow:#b45c00;--bad:#c22a2a;font:14px/1.45 system-ui,-apple-system,"Segoe UI",Helvetica,Arial,sans-serif;
color:var(--ink);background:#fff;max-width:1180px;margin:0 auto;overflow-wrap:anywhere}
.fd h1{font-size:21px;margin:0 0 14px}
.fd h2{font-size:15px;margin:24px 0 8px}
.fd p{margin:6px 0}
.fd .note{color:var(--soft);font-size:13px;font-weight:400}
.fd code,.fd pre{font:12px/1.5 ui-monospace,Menlo,Consolas,"DejaVu Sans Mono",monospace}
.fd pre{margin:6px 0 0;white-space:pre-wrap;max-height:420px;overflow:auto}
.fd summary{cursor:pointer}
.fd .state{font-size:12px;color:#fff;background:var(--main);border-radius:12px;padding:3px 10px;margin-left:8px;
vertical-align:3px;white-space:nowrap}
.fd .state.succeeded{background:var(--good)}
.fd .state.failed,.fd .state.failing{background:var(--bad)}
.fd .tiles{display:flex;flex-wrap:wrap;gap:8px}
.fd .tiles div{flex:1 0 auto;background:var(--pale);border-radius:6px;padding:8px 14px}
.fd .tiles b{display:block;font-size:18px}
.fd .cause{margin-top:16px;padding:10px 14px;background:#fdf3f3;border-left:4px solid var(--bad)}
.fd .cause b,.fd .bad{color:var(--bad)}
.fd .warn{color:var(--slow)}
.fd .curves{display:grid;grid-template-columns:repeat(auto-fit,minmax(300px,1fr));gap:10px}
.fd figure{margin:0;padding:8px 10px;max-width:564px;border:1px solid var(--rule);border-radius:6px}
.fd figcaption{display:flex;justify-content:space-between;gap:12px}
.fd figcaption b{white-space:nowrap}
.fd svg{display:block;width:100%}
.fd svg text{font-size:10.5px;fill:var(--soft)}
.fd svg .grid{stroke:var(--rule)}
.fd svg .band{fill:var(--tint);opacity:.5}
.fd svg .line{fill:none;stroke:var(--main);stroke-width:1.6;stroke-linejoin:round}
.fd svg .dot{fill:var(--main)}
.fd svg .saved{fill:var(--good)}
.fd svg .broke{stroke:var(--bad);stroke-dasharray:4 3}
.fd svg .even{fill:var(--tint);shape-rendering:crispEdges}
.fd svg .slow{fill:var(--slow)}
.fd svg .median{stroke:var(--ink);stroke-dasharray:4 4}
.fd table{width:100%;border-collapse:collapse}
.fd td{padding:4px 14px 4px 0;border-top:1px solid var(--rule);vertical-align:baseline}
.fd td.fit{width:1%;white-space:nowrap}
.fd .bar{height:11px;border-radius:2px;background:var(--tint)}
.fd .bar.slow{background:var(--slow)}
.fd .bar.kept{background:var(--good)}
.fd .hosts{display:grid;grid-template-columns:repeat(auto-fill,minmax(270px,1fr));gap:6px 16px;font-size:12px}
.fd .rank{display:inline-block;min-width:26px;margin:2px 2px 0 0;padding:1px 2px;border-radius:3px;font-size:11px;
text-align:center;background:#ece6fb}
.fd .rank.slow{background:var(--slow);color:#fff}
.fd .rank.blamed{background:var(--bad);color:#fff}
.fd .lines{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(440px,100%),1fr));gap:8px;margin:8px 0}
.fd .lines>div{background:var(--pale);border-radius:6px;padding:8px 12px}
"""
