"""The works that the methods paragraph may cite."""

from typing import NamedTuple


class Reference(NamedTuple):
    citation: str  # the in-text form
    entry: str  # the form in the reference list


RIZOS = Reference(
    "Rizos et al., 2023",
    "Rizos G, Calvo RA, Schuller BW. Positive-pair redundancy reduction regularisation for "
    "speech-based asthma diagnosis prediction. In: Proc. ICASSP; 2023.",
)
VGGISH = Reference(
    "Hershey et al., 2017",
    "Hershey S, et al. CNN architectures for large-scale audio classification. In: Proc. ICASSP; 2017. "
    "p. 131–135. doi:10.1109/ICASSP.2017.7952132",
)
MOBILENET = Reference(
    "Howard et al., 2017",
    "Howard AG, et al. MobileNets: efficient convolutional neural networks for mobile vision "
    "applications. arXiv:1704.04861; 2017.",
)
WHISPER = Reference(
    "Radford et al., 2023",
    "Radford A, et al. Robust speech recognition via large-scale weak supervision. In: Proc. ICML; 2023. "
    "PMLR 202:28492–28518.",
)
WAV2VEC2 = Reference(
    "Baevski et al., 2020",
    "Baevski A, Zhou Y, Mohamed A, Auli M. wav2vec 2.0: a framework for self-supervised learning of "
    "speech representations. Adv Neural Inf Process Syst. 2020;33:12449–12460.",
)
HUBERT = Reference(
    "Hsu et al., 2021",
    "Hsu WN, et al. HuBERT: self-supervised speech representation learning by masked prediction of hidden "
    "units. IEEE/ACM Trans Audio Speech Lang Process. 2021;29:3451–3460.",
)
WAVLM = Reference(
    "Chen et al., 2022",
    "Chen S, et al. WavLM: large-scale self-supervised pre-training for full stack speech processing. "
    "IEEE J Sel Top Signal Process. 2022;16(6):1505–1518.",
)
BARLOW = Reference(
    "Zbontar et al., 2021",
    "Zbontar J, et al. Barlow Twins: self-supervised learning via redundancy reduction. In: Proc. ICML; "
    "2021. p. 12310–12320.",
)
DELONG = Reference(
    "DeLong et al., 1988",
    "DeLong ER, DeLong DM, Clarke-Pearson DL. Comparing the areas under two or more correlated receiver "
    "operating characteristic curves: a nonparametric approach. Biometrics. 1988;44(3):837–845. "
    "doi:10.2307/2531595",
)
OVERLAP = Reference(
    "Li et al., 2018",
    "Li F, Morgan KL, Zaslavsky AM. Balancing covariates via propensity score weighting. J Am Stat Assoc. "
    "2018;113(521):390–400. doi:10.1080/01621459.2016.1260466",
)
DECISION_CURVE = Reference(
    "Vickers and Elkin, 2006",
    "Vickers AJ, Elkin EB. Decision curve analysis: a novel method for evaluating prediction models. "
    "Med Decis Making. 2006;26(6):565–574. doi:10.1177/0272989X06295361",
)
AGREEMENT = Reference(
    "Bland and Altman, 1986",
    "Bland JM, Altman DG. Statistical methods for assessing agreement between two methods of "
    "clinical measurement. Lancet. 1986;327(8476):307–310.",
)
REPEATED_AGREEMENT = Reference(
    "Bland and Altman, 2007",
    "Bland JM, Altman DG. Agreement between methods of measurement with multiple observations per "
    "individual. J Biopharm Stat. 2007;17(4):571–582. doi:10.1080/10543400701329422",
)
ICC = Reference(
    "Shrout and Fleiss, 1979",
    "Shrout PE, Fleiss JL. Intraclass correlations: uses in assessing rater reliability. Psychol Bull. "
    "1979;86(2):420–428. doi:10.1037/0033-2909.86.2.420",
)
_ALL_REFERENCES = [value for value in globals().copy().values() if isinstance(value, Reference)]


def list_cited_entries(text: str) -> list[str]:
    return sorted(reference.entry for reference in _ALL_REFERENCES if reference.citation in text)
