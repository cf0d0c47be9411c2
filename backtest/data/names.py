"""The column names that vendors use, in common languages, and the role that each name denotes.

A role is the meaning of a column: "time", "date", "open", "high", "low", "close", "adj_close", "volume",
"rate" (funding) or "ticker".
"""

import re
import unicodedata
from functools import lru_cache

# The least ambiguous name of each role comes first. Matching ignores case, accents, punctuation, numbering
# and bracketed units: "1. Open (USD)" matches "open".
_NAMES_BY_ROLE = {
    "time": """time opentime starttime timeopen timeperiodstart timestamp datetime unix unixtimestamp unixtime
        epoch timestampms opentimestamp opentimems timestamputc datetimeutc timeutc utc gmttime localtime
        fundingtime fundingratetimestamp fundingtimestamp calctime settletime settlementtime ts tsevent t
        start begin candledatetimeutc snappedat tradetime zeit uhrzeit zeitstempel heure hora ora czas godzina
        tijd saat время 时间 時間 交易时间 時刻 日時 시간 hour closetime timeclose""",
    "date": """date tradedate tradingdate dateutc dtyyyymmdd observationdate pricedate day dt datum data fecha
        tarih dato päivämäärä ngày tanggal дата 日期 交易日期 日付 年月日 날짜 일자""",
    "open": """open openprice openingprice priceopen opening pxopen o eröffnung eröffnungskurs erster
        ouverture ouv apertura abertura otwarcie openingskoers öppningskurs acilis pembukaan открытие откр
        开盘 开盘价 開盤 開盤價 始値 시가 first premier eroeffnung öppning openen mởcửa
        giámởcửa mở""",
    "high": """high highprice pricehigh highest highestprice pxhigh h max maximum hoch höchst höchstkurs
        tageshoch haut plushaut máximo máxima massimo najwyższy hoog hoogste högsta yüksek tertinggi максимум
        макс 最高 最高价 最高價 高 高値 고가 hoechst högst caonhất cao""",
    "low": """low lowprice pricelow lowest lowestprice pxlow l min minimum tief tiefst tiefstkurs tagestief
        bas plusbas mínimo mínima najniższy laag laagste lägsta düşük terendah минимум мин 最低 最低价 最低價
        低 安値 저가 lägst thấpnhất thấp""",
    "close": """close closeprice closingprice priceclose closing closelast c schluss schlusskurs clôture
        fermeture cierre fechamento chiusura zamknięcie slot slotkoers stängningskurs kapanis закрытие 收盘
        收盘价 收盤 收盤價 終値 종가 last lastprice pxlast price zuletzt letzter dernier último ostatnio şimdi
        terakhir kurs cours precio preço prezzo цена settle ltp laatste
        sluiten stängning đóngcửa giáđóngcửa lầncuối""",
    "adj_close": """adjclose adjustedclose closeadj closeadjusted adjcloseprice adjustedcloseprice adjusted
        cierreajustado fechamentoajustado clôtureajustée 調整後終値 수정종가""",
    "volume": """volume vol v realvolume basevolume volumebase volumefrom volumetraded totalvolume pxvolume
        sharestraded totaltradedquantity volumen volumi wolumen volym stücke hacim объем 成交量 交易量 出来高
        거래량 stuecke hac tradingvolume noofshares tickvolume tickvol khốilượng kl""",
    "rate": """fundingrate lastfundingrate realizedrate funding rate 资金费率""",
    "ticker": """ticker symbol tscode secid pair instrument instid code tic stock asset coin тикер 股票代码
        代码 证券代码 tickersymbol tradingsymbol symbolname symbolid símbolo symbole isin productid
        currencypair stockcode stockname security company companyname name""",
}
TIME_ROLES = ("time", "date")
INVERSE_COLUMN = "inverse_contract"  # Marks the bars of an inverse contract.
MARKET_CAP_COLUMN = "market_cap"  # Unlike the price, it is not changed by a split.
# The split ratio on the first bar at the new price, and NaN elsewhere. A column is sliced with the bars.
SPLIT_COLUMN = "declared_split"
_ADJUSTED_PATTERN = "(split)?adj(usted)?|ajus(tado|tee?)?|aggiustat[ao]|bereinigt(er)?"


def normalize_name(name: object) -> str:
    """Return the lowercase letters and digits of `name`, without accents, numbering or a bracketed unit."""
    text = re.sub(r"^\W*\d+[a-z]?\.\s|(?<=\S)\s*[(\[].*[)\]]", "", str(name).strip())
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text.casefold().replace("ı", "i"))))  # noqa: RUF001


_ROLES = {normalize_name(name): role for role, names in _NAMES_BY_ROLE.items() for name in names.split()}
_RANKS = {name: rank for rank, name in enumerate(_ROLES)}


@lru_cache(maxsize=4096)
def get_role(name: object) -> str | None:
    """Return the role of a column called `name`, or None if the name is unknown."""
    normalized = normalize_name(name)
    if re.fullmatch(r"(?i:volume)[ _][A-Z0-9]*[A-Z]{3}", str(name).strip()):  # In a currency: "Volume BTC".
        return "volume"
    if re.search(r"(?i)[(\[]\s*adj", str(name)):
        return "adj_close" if normalized == "close" else None
    return _ROLES.get(normalized) or ("adj_close" if get_adjusted_role(name) == "close" else None)


def get_rank(name: object) -> int:
    """Return the priority of `name` among the names of its role. Lower is better; the role itself is -1."""
    if name in _NAMES_BY_ROLE:
        return -1
    normalized = normalize_name(name)
    # "T" is the end of the bar in APIs where "t" is its start.
    is_listed = name != "T" and _ROLES.get(normalized) == get_role(name)
    return _RANKS.get(normalized, len(_RANKS)) if is_listed else len(_RANKS)


@lru_cache(maxsize=4096)
def get_adjusted_role(name: object) -> str | None:
    """Return the role of which a column such as "Adj. Open" or "adjVolume" is the adjusted form, or None."""
    base_name, match_count = re.subn(_ADJUSTED_PATTERN, "", normalize_name(name))
    return _ROLES.get(base_name) if match_count else None


def split_qualified_name(name: object) -> tuple[str | None, str]:
    """Split a name such as "AAPL.Open", "Close_MSFT", "bidhigh" or "mid.o" into its role and its qualifier.

    The role is None if `name` has no such form.
    """
    text = re.sub(r"[()'\"]", "", str(name)).strip()
    fields = "adj[ ._]?close|adjusted|open|high|low|close|volume"
    for pattern in (
        rf"(?P<qualifier>.+?)[ ._,-]*(?P<field>{fields})",
        rf"(?P<field>{fields})[ ._,-]+(?P<qualifier>.+)",
        r"(?P<qualifier>.+)[._](?P<field>[ohlc])",
    ):
        if match := re.fullmatch(pattern, text, re.I):
            return get_role(match["field"]), match["qualifier"]
    return None, ""
